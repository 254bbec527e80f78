//! The file behind `--keys`.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

const MAX_FILE_MIB: u64 = 32;
/// The library's limit, checked here so that the message can name the line.
const MAX_KEY_BYTES: usize = 1024;

/// The keys in the order of their lines.
pub fn read(path: &Path) -> Result<Vec<String>> {
    read_bytes(path)
        .and_then(|bytes| parse(&bytes))
        .with_context(|| format!("cannot replay {}", path.display()))
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    let length = File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(length as u64 <= limit, "it is over {MAX_FILE_MIB} MiB; replay a part of it");
    Ok(bytes)
}

fn parse(bytes: &[u8]) -> Result<Vec<String>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed && !text.contains('\0'), "it is not UTF-8 text; save it as UTF-8");
    let mut keys = Vec::new();
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        let key = line.trim();
        ensure!(
            key.len() <= MAX_KEY_BYTES,
            "line {number} has {} bytes, and a key may have {MAX_KEY_BYTES}; put one key on each line",
            key.len()
        );
        if !key.is_empty() {
            keys.push(key.to_owned());
        }
    }
    ensure!(!keys.is_empty(), "it has no keys; put one key on each line");
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn any_bytes_are_refused_or_give_keys_that_read_the_same_however_they_are_saved() {
        let mut accepted = 0;
        fuzz::cases(5000, |rng| {
            let Ok(keys) = parse(&fuzz::mutated(rng, "7\r\n shop 8 \n\n東京\r9".as_bytes()))
            else {
                return;
            };
            assert!(
                keys.iter().all(|key| !key.is_empty() && !key.contains(['\r', '\n', '\0'])),
                "{keys:?}"
            );
            let saved =
                format!("\u{feff}{}", keys.join(fuzz::pick(rng, &["\n", "\r\n", "\r", " \n\n\t"])));
            let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert_eq!([&parse(saved.as_bytes()).unwrap(), &parse(&utf16).unwrap()], [&keys; 2]);
            accepted += 1;
        });
        assert!(accepted > 1000, "{accepted}");
    }
}
