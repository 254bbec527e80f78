//! What some parts of a key name: one entry, or a group of entries.

use std::{fmt::Write, sync::Arc};

use super::values::InDoubt;
use crate::gateway::{
    change_log::{followed::Followed, rule::KeyPart},
    key::{KeyType, Part, RowKey},
    sql::Dialect,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Key(RowKey),
    Group(String),
}

/// The groups of each key, for `CacheBuilder::groups`.
pub fn groups_of(
    mut groups: Vec<Vec<KeyPart>>,
) -> impl Fn(&RowKey) -> Vec<String> + Send + Sync + 'static {
    groups.iter_mut().for_each(|group| group.sort_unstable());
    move |key| {
        let name = |group: &Vec<_>| group_name(group, group.iter().map(|&at| &key.parts()[at]));
        groups.iter().map(name).collect()
    }
}

/// Such as `0,2:7:en`. A `:` in a value is left as it is, since a clash costs only a load.
fn group_name<'a>(parts: &[KeyPart], values: impl Iterator<Item = &'a Part>) -> String {
    let mut name = parts.iter().map(KeyPart::to_string).collect::<Vec<_>>().join(",");
    values.for_each(|value| _ = write!(name, ":{value}"));
    name
}

/// Makes targets from the values of some parts of one cache's key.
pub struct Aim {
    followed: Arc<Followed>,
    /// In order.
    parts: Vec<KeyPart>,
    types: Vec<KeyType>,
}

impl Aim {
    /// Also gives the source of each part, in the order that `targets` takes them. `None` if the
    /// parts are neither the whole key nor a group.
    pub fn new<T: Clone>(
        followed: &Arc<Followed>,
        sources: &[(KeyPart, T)],
    ) -> Option<(Self, Vec<T>)> {
        let mut sources = sources.to_vec();
        sources.sort_by_key(|(part, _)| *part);
        sources.dedup_by_key(|(part, _)| *part);
        let (parts, sources): (Vec<_>, Vec<_>) = sources.into_iter().unzip();
        let key = followed.subject.key.types();
        let types = parts.iter().map(|&part| key.get(part).copied()).collect::<Option<_>>()?;
        let is_group = |group: &Vec<KeyPart>| {
            group.len() == parts.len() && group.iter().all(|part| parts.contains(part))
        };
        (parts.len() == key.len() || followed.groups.iter().any(is_group))
            .then(|| (Self { followed: followed.clone(), parts, types }, sources))
    }

    /// Hands `found` what one row names. `part` folds the row's value at an index.
    pub fn targets(
        &self,
        part: impl Fn(usize, KeyType, Dialect) -> Result<Option<Part>, InDoubt>,
        mut found: impl FnMut(Target),
    ) -> Result<(), InDoubt> {
        let Followed { subject, cache, .. } = &*self.followed;
        let parts = self.types.iter().enumerate().map(|(at, &it)| part(at, it, subject.dialect));
        let Some(key) = parts.collect::<Result<Option<RowKey>, _>>()? else { return Ok(()) };
        let target = |key: RowKey| match self.parts.len() == subject.key.len() {
            true => Target::Key(key),
            false => Target::Group(group_name(&self.parts, key.parts().iter())),
        };
        if cache.accepts(&key) {
            found(target(key));
        } else {
            plain_spellings(&key).filter(|key| cache.accepts(key)).map(target).for_each(found);
        }
        Ok(())
    }
}

/// A value that is too long for a key may equal one that is not, without its padding or accents.
fn plain_spellings(key: &RowKey) -> impl Iterator<Item = RowKey> {
    let mut spellings = vec![Vec::new()];
    for part in key.parts() {
        let forms = match part {
            Part::Text(text) => {
                floodwall::spelling_forms(text).into_iter().map(Part::Text).collect()
            }
            number => vec![number.clone()],
        };
        let longer = |start: Vec<Part>| {
            forms.iter().map(move |form| [&start[..], std::slice::from_ref(form)].concat())
        };
        spellings = spellings.into_iter().flat_map(longer).collect();
    }
    spellings.into_iter().map(RowKey::from_iter)
}
