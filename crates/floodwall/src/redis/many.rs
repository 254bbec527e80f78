//! One command on many keys, in one pipeline for each primary.

use super::{Redis, node::Node};
use futures_util::future::join_all;
use redis::{Cmd, Value};
use std::sync::Arc;

/// Redis serves no one else during a command, so a shared one stays short.
const KEYS_PER_DEL: usize = 512;

impl Redis {
    /// Whether each key is known to be deleted.
    pub async fn try_delete(&self, keys: &[&[u8]]) -> Vec<bool> {
        self.try_each("DEL", keys, KEYS_PER_DEL, |_| true).await
    }

    /// Whether each key is known to be missing from its primary.
    pub async fn are_missing(&self, keys: &[&[u8]]) -> Vec<bool> {
        self.try_each("STRLEN", keys, 1, |length| length == 0).await
    }

    /// Whether each key's command gave a number that passes `test`. Nothing is tried twice: a
    /// redirect or a refusal is left to [`run`](Self::run), one key at a time.
    async fn try_each(
        &self,
        command: &str,
        keys: &[&[u8]],
        keys_per_command: usize,
        test: fn(i64) -> bool,
    ) -> Vec<bool> {
        let (routes, mut shards) = (self.routes.load_full(), Vec::<(&Arc<Node>, Vec<_>)>::new());
        for (at, key) in keys.iter().enumerate() {
            let Some(node) = routes.node(key) else { continue };
            match shards.iter_mut().find(|(known, _)| Arc::ptr_eq(known, node)) {
                Some((_, places)) => places.push(at),
                None => shards.push((node, vec![at])),
            }
        }
        let on_each = shards.iter().map(async |(node, places)| {
            let link = node.live_link()?;
            // A command's keys must share a slot, and few do.
            let groups = places.chunks(if link.facts.cluster { 1 } else { keys_per_command });
            let mut commands = redis::Pipeline::with_capacity(groups.len());
            for group in groups.clone() {
                let bytes = group.iter().map(|&at| keys[at].len()).sum::<usize>() + command.len();
                let mut call = Cmd::with_capacity(group.len() + 1, bytes);
                group.iter().fold(call.arg(command), |call, &at| call.arg(keys[at]));
                commands.add_command(call);
            }
            Some(groups.zip(link.send(&commands).await.ok()?.values))
        });
        let mut passed = vec![false; keys.len()];
        for (group, reply) in join_all(on_each).await.into_iter().flatten().flatten() {
            let passes = matches!(reply, Value::Int(number) if test(number));
            group.iter().for_each(|&at| passed[at] = passes);
        }
        passed
    }
}
