//! The file behind `--keys`.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

const MAX_FILE_MIB: u64 = 32;
/// The library's limit, checked here so that the message can name the line.
const MAX_KEY_BYTES: usize = 1024;

/// The keys in the order of their lines.
pub fn read(path: &Path) -> Result<Vec<String>> {
    read_text(path)
        .and_then(|text| parse(&text))
        .with_context(|| format!("cannot replay {}", path.display()))
}

fn read_text(path: &Path) -> Result<String> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    let length = File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(length as u64 <= limit, "it is over {MAX_FILE_MIB} MiB; replay a part of it");
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed && !text.contains('\0'), "it is not UTF-8 text; save it as UTF-8");
    Ok(text.into_owned())
}

fn parse(text: &str) -> Result<Vec<String>> {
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
