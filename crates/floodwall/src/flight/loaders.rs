//! The user's loaders, with their types erased.

use crate::{
    Key,
    error::BoxError,
    key::{Name, text_of},
};
use foldhash::HashMap;
use futures_util::{FutureExt, future::BoxFuture};

type Loader<In, Out> = Box<dyn Fn(In) -> BoxFuture<'static, Result<Out, BoxError>> + Send + Sync>;

/// A cache has at least one.
pub(crate) struct Loaders<K, V> {
    pub one: Option<Loader<K, Option<V>>>,
    pub many: Option<Loader<Vec<K>, Vec<Option<V>>>>,
}

impl<K: Key + 'static, V: 'static> Loaders<K, V> {
    pub fn with_one<Load, E>(self, load: impl Fn(K) -> Load + Send + Sync + 'static) -> Self
    where
        Load: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        Self {
            one: Some(Box::new(move |key| {
                load(key).map(|loaded| loaded.map_err(Into::into)).boxed()
            })),
            ..self
        }
    }

    pub fn with_many<Load, Rows, E>(
        self,
        load: impl Fn(Vec<K>) -> Load + Send + Sync + 'static,
    ) -> Self
    where
        Load: Future<Output = Result<Rows, E>> + Send + 'static,
        Rows: IntoIterator<Item = (K, V)> + 'static,
        E: Into<BoxError> + 'static,
    {
        let in_order = move |keys: Vec<K>| {
            let places: HashMap<_, _> = keys.iter().map(text_of).zip(0..).collect();
            load(keys).map(move |rows| arrange(rows.map_err(Into::into)?, &places)).boxed()
        };
        Self { many: Some(Box::new(in_order)), ..self }
    }
}

/// A row for a key that was not asked for is dropped: no lease covers it.
fn arrange<K: Key, V>(
    rows: impl IntoIterator<Item = (K, V)>,
    places: &HashMap<Name, usize>,
) -> Result<Vec<Option<V>>, BoxError> {
    let mut values: Vec<_> = places.iter().map(|_| None).collect();
    for (key, value) in rows {
        if places.get(&text_of(&key)).is_some_and(|&place| values[place].replace(value).is_some()) {
            return Err("it returned two rows for one key".into());
        }
    }
    Ok(values)
}

impl<K, V> Loaders<K, V> {
    /// One result for each key, in order.
    pub(super) async fn call(&self, mut keys: Vec<K>) -> Result<Vec<Option<V>>, BoxError> {
        match (&self.one, &self.many) {
            (Some(one), _) if keys.len() == 1 => Ok(vec![one(keys.remove(0)).await?]),
            (_, Some(many)) => many(keys).await,
            _ => Err("the cache has no batch loader".into()),
        }
    }
}
