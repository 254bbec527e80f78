//! Routing and applying, with caches in memory.
