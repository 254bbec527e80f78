//! Keeps `sqlparser` and its trees from overflowing the stack.

/// A chain of operators is a tree as deep as it is long, and dropping a tree recurses.
pub const MAX_PARSED_TOKENS: usize = 10_000;
/// `sqlparser` has large frames, and may run at the bottom of a deep walk. Few pages are touched.
const STACK_BYTES: usize = 32 << 20;

/// A tree must be made, read and dropped inside `work`.
pub fn with_parser_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(STACK_BYTES, work)
}
