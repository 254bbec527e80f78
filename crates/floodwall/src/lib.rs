//! A read-through cache that keeps a database standing when its cache fails.
