//! How a key becomes a query's arguments, which depends on the columns that it is compared with.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use uuid::Uuid;

use super::spelling::is_own_spelling;
use crate::gateway::{
    calendar::UTC,
    connect::NoConnection,
    database::{Argument, Cell, ColumnKind, Database, Row, Statement},
    key::{KeyType, Part, RowKey},
    sql::{Comparison, Dialect, Query, comparisons},
};

/// A migration may change a column, so what is known of it is asked again after this.
const MAX_AGE: Duration = Duration::from_secs(30);
/// The same, once a load has failed or found nothing.
const MAX_AGE_IN_DOUBT: Duration = Duration::from_secs(1);
const SAMPLE_ROWS: usize = 100;

/// How a column that is not of a UUID type holds one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum UuidForm {
    Text { has_hyphens: bool, is_upper: bool },
    Bytes,
}

/// The first is how a key is bound unless the column says otherwise.
const UUID_FORMS: [UuidForm; 5] = [
    UuidForm::Text { has_hyphens: true, is_upper: false },
    UuidForm::Text { has_hyphens: true, is_upper: true },
    UuidForm::Text { has_hyphens: false, is_upper: false },
    UuidForm::Text { has_hyphens: false, is_upper: true },
    UuidForm::Bytes,
];

#[derive(Clone, PartialEq)]
struct Parameter {
    part: usize,
    key_type: KeyType,
    column: Option<ColumnKind>,
    uuid_form: UuidForm,
}

pub struct Binding {
    dialect: Dialect,
    parameters: Vec<Parameter>,
    /// `None` while the columns have not been seen, or held no UUID to go by.
    learned: Option<Instant>,
}

impl Binding {
    pub fn arguments(&self, key: &RowKey) -> Result<Vec<Argument>> {
        self.parameters
            .iter()
            .map(|parameter| parameter.argument(&key.parts()[parameter.part]))
            .collect()
    }

    /// Whether each part of a key is bound in one form, wherever the query has it.
    pub fn is_uniform(&self) -> bool {
        let agree = |a: &Parameter, b: &Parameter| a.part != b.part || a.uuid_form == b.uuid_form;
        self.parameters.iter().all(|a| self.parameters.iter().all(|b| agree(a, b)))
    }

    /// One argument for each part of the key.
    pub fn parts(&self, key: &RowKey) -> Result<Vec<Argument>> {
        let argument = |(index, part)| {
            let parameter = self.parameters.iter().find(|parameter| parameter.part == index);
            parameter.context("the query does not use the whole key")?.argument(part)
        };
        key.parts().iter().enumerate().map(argument).collect()
    }

    /// Arguments of the right types, for preparing the query.
    pub fn placeholders(&self) -> Vec<Argument> {
        let placeholder = |parameter: &Parameter| match parameter.key_type {
            KeyType::Integer => Argument::Signed(0),
            KeyType::Binary => Argument::Bytes(Vec::new()),
            _ => Argument::Text(String::new()),
        };
        self.parameters.iter().map(placeholder).collect()
    }

    /// A number or a date has spellings outside its key's family, such as `2024-2-29`. A purge would
    /// miss those, and so would a filter.
    pub fn is_own_spelling(&self, key: &RowKey) -> bool {
        self.parameters.iter().all(|&Parameter { part, key_type, column, .. }| {
            let (Part::Text(text), Some(column)) = (&key.parts()[part], column) else {
                return true;
            };
            // As in `id = $1 OR slug = $1`, where any text may be a slug.
            let meets_text =
                |other: &Parameter| other.part == part && other.column == Some(ColumnKind::Text);
            self.parameters.iter().any(meets_text)
                || is_own_spelling(text, key_type, column, self.dialect)
        })
    }
}

impl Parameter {
    fn argument(&self, part: &Part) -> Result<Argument> {
        Ok(match (part, self.key_type) {
            (Part::Signed(number), _) => Argument::Signed(*number),
            (Part::Unsigned(number), _) => Argument::Unsigned(*number),
            (Part::Text(text), KeyType::Binary) => Argument::Bytes(BASE64_STANDARD.decode(text)?),
            (Part::Text(text), KeyType::Uuid) => self.uuid_form.argument(Uuid::try_parse(text)?),
            (Part::Text(text), KeyType::Timestamp) => {
                let text = text.replacen('T', " ", 1);
                match text.strip_suffix(UTC) {
                    Some(utc) => Argument::Instant(utc.into()),
                    None => Argument::Text(text),
                }
            }
            (Part::Text(text), _) => Argument::Text(text.clone()),
        })
    }
}

impl UuidForm {
    fn argument(self, uuid: Uuid) -> Argument {
        let Self::Text { has_hyphens, is_upper } = self else {
            return Argument::Bytes(uuid.as_bytes().into());
        };
        let text = if has_hyphens { uuid.to_string() } else { uuid.simple().to_string() };
        Argument::Text(if is_upper { text.to_ascii_uppercase() } else { text })
    }

    /// Whether it finds a sampled value. `None` if that is no UUID.
    fn finds(self, Row { cells, .. }: &Row) -> Option<bool> {
        let stored = match cells.first()? {
            Cell::Binary(bytes) if bytes.len() == 16 => return Some(self == Self::Bytes),
            Cell::Binary(bytes) => str::from_utf8(bytes).ok()?,
            Cell::Text(text) => text,
            _ => return None,
        };
        let Argument::Text(bound) = self.argument(Uuid::try_parse(stored).ok()?) else {
            return Some(false);
        };
        let ignores_case = matches!(cells.get(1), Some(Cell::Bool(true) | Cell::Integer(1)));
        Some(bound == stored || (ignores_case && bound.eq_ignore_ascii_case(stored)))
    }
}

/// Keeps a query's [`Binding`] up to date.
pub struct Binder {
    comparisons: Vec<Comparison>,
    current: Mutex<Arc<Binding>>,
    learning: tokio::sync::Mutex<()>,
}

impl Binder {
    pub fn new(query: &Query, types: &[KeyType]) -> Self {
        let parameter = |&part: &usize| Parameter {
            part,
            key_type: types[part],
            column: None,
            uuid_form: UUID_FORMS[0],
        };
        let parameters: Vec<_> = query.parts.iter().map(parameter).collect();
        let mut comparisons = comparisons(query);
        comparisons.retain(|comparison| {
            parameters.get(comparison.parameter).is_some_and(|parameter| match parameter.key_type {
                KeyType::Uuid => !comparison.is_cast,
                key_type => {
                    matches!(key_type, KeyType::Text | KeyType::Lowercase | KeyType::Timestamp)
                }
            })
        });
        let binding = Binding { dialect: query.dialect, parameters, learned: None };
        Self { comparisons, current: Mutex::new(binding.into()), learning: Default::default() }
    }

    /// What is known without asking the database.
    pub fn known(&self) -> Arc<Binding> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub async fn binding(&self, database: &Database) -> Result<Arc<Binding>> {
        self.no_older_than(MAX_AGE, database).await
    }

    /// After `used` found nothing: another way to bind a UUID, if its column has changed.
    pub async fn other_than(&self, used: &Binding, database: &Database) -> Option<Arc<Binding>> {
        let has_uuid = used.parameters.iter().any(|parameter| parameter.key_type == KeyType::Uuid);
        if !has_uuid || used.learned.is_none() {
            return None;
        }
        let binding = self.no_older_than(MAX_AGE_IN_DOUBT, database).await.ok()?;
        (binding.parameters != used.parameters).then_some(binding)
    }

    async fn no_older_than(&self, age: Duration, database: &Database) -> Result<Arc<Binding>> {
        let known = self.known();
        if self.comparisons.is_empty() || known.learned.is_some_and(|at| at.elapsed() < age) {
            return Ok(known);
        }
        let _learning = self.learning.lock().await;
        let newest = self.known();
        if !Arc::ptr_eq(&known, &newest) {
            return Ok(newest);
        }
        let learned = Arc::new(Box::pin(self.learn(&known, database)).await?);
        *self.current.lock().unwrap_or_else(PoisonError::into_inner) = learned.clone();
        Ok(learned)
    }

    async fn learn(&self, known: &Binding, database: &Database) -> Result<Binding> {
        let (mut parameters, mut is_settled) = (known.parameters.clone(), true);
        for comparison in &self.comparisons {
            let Some((table, kind)) = find_column(comparison, database).await? else { continue };
            let parameter = &mut parameters[comparison.parameter];
            (parameter.column, parameter.uuid_form) = (Some(kind), UUID_FORMS[0]);
            if parameter.key_type == KeyType::Uuid
                && matches!(kind, ColumnKind::Text | ColumnKind::Binary)
            {
                let sample = sample(comparison, table, kind, database).await.with_context(|| {
                    format!("cannot see how `{}` holds a UUID. To bind it as text, cast the parameter", comparison.column)
                })?;
                is_settled &= !sample.is_empty();
                parameter.uuid_form = uuid_form(&comparison.column, kind, &sample)?;
            }
        }
        Ok(Binding { dialect: known.dialect, parameters, learned: is_settled.then(Instant::now) })
    }
}

fn statement(sql: &str, database: &Database) -> Result<Arc<Statement>> {
    Query::new(sql, 0, database.dialect()).map(Statement::new)
}

/// Which of the comparison's tables has its column, and the column's kind.
async fn find_column(
    comparison: &Comparison,
    database: &Database,
) -> Result<Option<(usize, ColumnKind)>> {
    for (table, probe) in comparison.probes(&comparison.column, 0).enumerate() {
        let Ok(probe) = statement(&probe, database) else { continue };
        match database.describe(&probe, Vec::new()).await {
            Ok(found) => return Ok(found.kinds.first().map(|&kind| (table, kind))),
            Err(error) if error.is::<NoConnection>() => return Err(error),
            Err(_) => {}
        }
    }
    Ok(None)
}

/// Some of the column's values, each with whether the column ignores case.
async fn sample(
    comparison: &Comparison,
    table: usize,
    kind: ColumnKind,
    database: &Database,
) -> Result<Vec<Row>> {
    let column = &comparison.column;
    let mut selected = format!("{column} AS held");
    if kind == ColumnKind::Text {
        selected +=
            &format!(", {column} = lower({column}) AND {column} = upper({column}) AS any_case");
    }
    let probe = comparison.probes(&selected, SAMPLE_ROWS).nth(table).unwrap_or_default();
    database.probe(&statement(&probe, database)?).await
}

fn uuid_form(column: &str, kind: ColumnKind, sample: &[Row]) -> Result<UuidForm> {
    if sample.is_empty() && kind == ColumnKind::Binary {
        return Ok(UuidForm::Bytes);
    }
    let finds_all = |form: &UuidForm| sample.iter().all(|row| form.finds(row) != Some(false));
    UUID_FORMS.into_iter().find(finds_all).with_context(|| {
        format!(
            "`{column}` holds UUIDs in more than one form, so a key would miss some rows. Compare \
             them in one form, as in `lower(replace({column}, '-', '')) = $1`, or use key = \"text\""
        )
    })
}
