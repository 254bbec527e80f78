//! The text of views and policies. The server locks their tables to write it out, so it is asked
//! only when the text can have changed, and gives up at once if a migration holds a lock.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{
    facts::{Definition, Oid},
    question::Question,
};
use crate::gateway::database::Database;

/// The text spells the names of what it refers to, with a schema where the search path needs one.
const REFERENCES: &str = "SELECT ARRAY(SELECT md5(concat(current_schemas(true), ARRAY(
        SELECT CASE refclassid
            WHEN 'pg_class'::regclass THEN concat(refobjid::regclass, ' ', (SELECT attname
                FROM pg_attribute WHERE attrelid = refobjid AND attnum = refobjsubid))
            WHEN 'pg_proc'::regclass THEN refobjid::regprocedure::text
            WHEN 'pg_type'::regclass THEN concat(refobjid::regtype,
                ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = refobjid ORDER BY oid)) END
        FROM pg_depend WHERE classid = (item->>0)::oid AND objid = (item->>1)::oid ORDER BY 1)))
    FROM unnest(ARRAY(SELECT jsonb_array_elements($1::text::jsonb)))
        WITH ORDINALITY list (item, place) ORDER BY place) AS list";

const TEXTS: &str = "SELECT ARRAY(SELECT CASE
        WHEN set_config('lock_timeout', '50ms', true) IS NULL THEN NULL
        WHEN (item->>0)::oid = 'pg_policy'::regclass
            THEN (SELECT pg_get_expr(polqual, polrelid) FROM pg_policy WHERE oid = (item->>1)::oid)
        ELSE (SELECT rtrim(pg_get_viewdef(ev_class), ';') FROM pg_rewrite
            WHERE oid = (item->>1)::oid) END
    FROM unnest(ARRAY(SELECT jsonb_array_elements($1::text::jsonb)))
        WITH ORDINALITY list (item, place) ORDER BY place) AS list";

/// Texts of definitions that are long gone are forgotten when this many more are known than used.
const MAX_UNUSED: usize = 4096;

#[derive(Deserialize)]
struct Answer {
    list: Vec<Option<String>>,
}

pub type Texts = HashMap<Definition, String>;

pub struct Definitions {
    references: Question<Answer>,
    texts: Question<Answer>,
    known: Mutex<HashMap<(Oid, Oid), Known>>,
}

struct Known {
    revision: (String, Option<String>),
    text: String,
}

impl Definitions {
    pub fn new(database: &Database) -> Result<Self> {
        let references = Question::new(database, REFERENCES)?;
        Ok(Self { references, texts: Question::new(database, TEXTS)?, known: Mutex::default() })
    }

    /// `None` if one of them has just been dropped.
    pub async fn texts(&self, wanted: Vec<&Definition>) -> Result<Option<Texts>> {
        let mut texts = Texts::new();
        if wanted.is_empty() {
            return Ok(Some(texts));
        }
        let references = self.references.ask(Some(serde_json::to_string(&wanted)?)).await?.list;
        let (mut missing, mut revisions) = (Vec::new(), Vec::new());
        for (&definition, references) in wanted.iter().zip(references) {
            let revision = (definition.2.clone(), references);
            match self.known().get(&(definition.0, definition.1)) {
                Some(known) if known.revision == revision => {
                    texts.insert(definition.clone(), known.text.clone());
                }
                _ => {
                    missing.push(definition);
                    revisions.push(revision);
                }
            }
        }
        if missing.is_empty() {
            return Ok(Some(texts));
        }
        let answer = self.texts.ask(Some(serde_json::to_string(&missing)?)).await;
        let answer = answer.context("cannot read the definition of a view or a policy")?;
        let mut known = self.known();
        if known.len() > wanted.len() + MAX_UNUSED {
            known.clear();
        }
        for ((definition, revision), text) in missing.into_iter().zip(revisions).zip(answer.list) {
            let Some(text) = text else { return Ok(None) };
            texts.insert(definition.clone(), text.clone());
            known.insert((definition.0, definition.1), Known { revision, text });
        }
        Ok(Some(texts))
    }

    fn known(&self) -> MutexGuard<'_, HashMap<(Oid, Oid), Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
