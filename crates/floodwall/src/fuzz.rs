//! Seeded, damaged input for the parsers' tests.

/// Copies of `sample`, each with a few bytes changed, runs overwritten or parts cut or repeated.
pub(crate) fn damaged(sample: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(sample.len() as u64);
    std::iter::repeat_with(move || {
        let mut bytes = sample.to_vec();
        for _ in 0..random.usize(1..4) {
            let from = random.usize(..=bytes.len());
            let run = from..bytes.len().min(from + random.usize(1..10));
            match random.u8(0..6) {
                0 => random.fill(&mut bytes[run]),
                1 => bytes[run].fill([0, 0x7f, 0x80, 0xff][random.usize(..4)]),
                2 => bytes.truncate(from),
                3 => drop(bytes.drain(run)),
                4 => bytes.extend_from_within(run),
                _ => bytes.insert(from, sample[random.usize(..sample.len())]),
            }
        }
        bytes
    })
}
