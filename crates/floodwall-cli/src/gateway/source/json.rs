//! A result on its way to being one JSON document.

use anyhow::{Result, ensure};

use super::fault::too_large;
use crate::gateway::database::{Row, Sink};

const USUAL_ROW_BYTES: usize = 512;

#[derive(PartialEq)]
pub struct Json {
    text: Vec<u8>,
    many_rows: bool,
    limit: usize,
}

impl Json {
    pub fn new(many_rows: bool, limit: usize) -> Self {
        Self { text: Vec::new(), many_rows, limit }
    }

    pub fn len(&self) -> usize {
        self.text.len()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn has_rows(&self) -> bool {
        !self.text.is_empty()
    }

    pub fn finish(mut self) -> Option<Vec<u8>> {
        if self.many_rows && self.has_rows() {
            self.text.push(b']');
        }
        // The local tier counts only the length.
        self.text.shrink_to_fit();
        self.has_rows().then_some(self.text)
    }
}

impl Sink for Json {
    fn empty(&self) -> Self {
        Self { text: Vec::new(), ..*self }
    }

    fn push(&mut self, row: Row) -> Result<()> {
        self.text.reserve(USUAL_ROW_BYTES);
        if self.many_rows {
            self.text.push(if self.has_rows() { b',' } else { b'[' });
        } else {
            ensure!(
                !self.has_rows(),
                "it returned more than one row. Make the key unique, or set rows = \"many\""
            );
        }
        serde_json::to_writer(&mut self.text, &row)?;
        ensure!(self.text.len() + usize::from(self.many_rows) <= self.limit, too_large(self.limit));
        Ok(())
    }
}
