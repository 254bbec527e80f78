//! Tag templates such as `shop:{shop}`, filled from a key's folded parts.

use anyhow::{Context, Result, ensure};

use super::{
    config::KeyParts,
    key::{KeyShape, RowKey},
};

#[derive(Clone)]
pub struct TagTemplate {
    prefix: String,
    slots: Vec<Slot>,
}

/// A placeholder, and the plain text after it.
#[derive(Clone)]
struct Slot {
    part: usize,
    shape: KeyShape,
    suffix: String,
}

impl TagTemplate {
    pub fn parse(template: &str, KeyParts(parts): &KeyParts) -> Result<Self> {
        let fix = || {
            let names: Vec<_> = parts.iter().map(|(name, _)| format!("{{{name}}}")).collect();
            format!("braces in a tag must name a part of the key: {}", names.join(", "))
        };
        ensure!((1..=1024).contains(&template.len()), "a tag must be from 1 byte to 1 KiB long");
        ensure!(template.matches('{').count() == template.matches('}').count(), fix());
        let mut pieces = template.split('{');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let slot = |piece: &str| {
            let (name, suffix) = piece.split_once('}')?;
            let part = parts.iter().position(|(known, _)| known == name)?;
            Some(Slot { part, shape: KeyShape::single(parts[part].1), suffix: suffix.into() })
        };
        Ok(Self { prefix, slots: pieces.map(slot).collect::<Option<_>>().with_context(fix)? })
    }

    pub fn fill(&self, key: &RowKey) -> String {
        let fill = |tag: String, slot: &Slot| tag + &key.part_text(slot.part) + &slot.suffix;
        self.slots.iter().fold(self.prefix.clone(), fill)
    }

    /// The spelling that [`fill`](Self::fill) gives to `tag`, if it fits: `shop:007` is `shop:7`.
    pub fn fold(&self, tag: &str) -> Option<String> {
        let mut rest = tag.strip_prefix(&self.prefix)?;
        let mut folded = self.prefix.clone();
        for (index, slot) in self.slots.iter().enumerate() {
            let is_last = index + 1 == self.slots.len();
            let (key, after) = if is_last {
                (slot.shape.parse(&[rest.strip_suffix(&slot.suffix)?]).ok()?, "")
            } else {
                // The separator may also occur inside the part, as `-` does in a UUID.
                rest.match_indices(&slot.suffix).find_map(|(at, suffix)| {
                    Some((slot.shape.parse(&[&rest[..at]]).ok()?, &rest[at + suffix.len()..]))
                })?
            };
            folded = folded + &key.part_text(0) + &slot.suffix;
            rest = after;
        }
        rest.is_empty().then_some(folded)
    }
}
