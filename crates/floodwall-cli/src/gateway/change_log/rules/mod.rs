//! Works out a cache's rules from its queries and the catalog. Nothing here does I/O.
