//! An election's key in Redis, and the rules for changing it. Pure. Times are on Redis's clock.

use crate::clock::{Micros, SECOND};

const MAGIC: &[u8; 3] = b"FE\x01";
/// How long a record stays live without renewal.
pub(super) const TERM: Micros = 3 * SECOND;
/// How long the checkpoint of a process that is gone is kept, and how many of them.
pub(super) const MEMORY: Micros = 3600 * SECOND;
const MAX_GONE: usize = 4;
/// A record that is further in the future was dated by another server's clock.
const SKEW: Micros = SECOND / 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    Gone = 0,
    Assisting = 1,
    Leading = 2,
}

/// Only its own process writes it, so a former leader cannot undo its successor's checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Record {
    pub id: u64,
    pub seat: u64,
    pub standing: Standing,
    pub written_at: Micros,
    pub as_of: Option<Micros>,
    pub data: Vec<u8>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Roll {
    /// Tells this roll from one that was lost. Zero if there is none.
    pub born: u64,
    /// The one that was written last comes first.
    pub records: Vec<Record>,
}

impl Roll {
    /// As it stands at `now`. Bytes that do not parse are an empty roll.
    pub fn at(bytes: &[u8], now: Micros) -> Self {
        let mut roll = Self::parse(bytes).unwrap_or_default();
        for record in &mut roll.records {
            if record.written_at > now + SKEW {
                (record.written_at, record.as_of) = (now - TERM, None);
            }
            if record.written_at <= now - TERM {
                record.standing = Standing::Gone;
            }
        }
        roll
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        fn word(rest: &mut &[u8]) -> Option<u64> {
            Some(u64::from_be_bytes(rest.split_off(..8)?.try_into().ok()?))
        }
        fn instant(rest: &mut &[u8]) -> Option<Micros> {
            word(rest).filter(|&instant| instant < 1 << 60).map(|instant| instant as Micros)
        }
        let rest = &mut bytes.strip_prefix(MAGIC)?;
        let (_revision, born, mut records) = (word(rest)?, word(rest)?, Vec::new());
        while let Some(&standing) = rest.split_off_first() {
            let standings = [Standing::Gone, Standing::Assisting, Standing::Leading];
            let (id, seat) = (word(rest)?, word(rest)?);
            let (written_at, as_of, length) = (instant(rest)?, instant(rest)?, word(rest)?);
            records.push(Record {
                id,
                seat,
                standing: *standings.get(usize::from(standing))?,
                written_at,
                as_of: Some(as_of).filter(|&as_of| as_of > 0),
                data: rest.split_off(..length.try_into().ok()?)?.to_vec(),
            });
        }
        Some(Self { born, records })
    }

    pub fn encode(&self, revision: u64) -> Vec<u8> {
        let born = if self.born == 0 { revision } else { self.born };
        let mut bytes = [&MAGIC[..], &revision.to_be_bytes(), &born.to_be_bytes()].concat();
        for Record { id, seat, standing, written_at, as_of, data } in &self.records {
            let [written_at, as_of] = [*written_at, as_of.unwrap_or(0)].map(|at| at.max(0) as u64);
            bytes.push(*standing as u8);
            bytes.extend(
                [*id, *seat, written_at, as_of, data.len() as u64].map(u64::to_be_bytes).concat(),
            );
            bytes.extend(data);
        }
        bytes
    }

    pub fn leader(&self, seat: u64) -> Option<u64> {
        let leads = |record: &&Record| record.seat == seat && record.standing == Standing::Leading;
        self.records.iter().find(leads).map(|record| record.id)
    }

    /// Changes nothing, and returns false, if the record claims a seat that another holds.
    pub fn enter(&mut self, record: Record) -> bool {
        let is_taken = self.leader(record.seat).is_some_and(|leader| leader != record.id);
        if is_taken && record.standing == Standing::Leading {
            return false;
        }
        let (now, mut gone) = (record.written_at, 0);
        self.records.retain(|other| other.id != record.id);
        self.records.insert(0, record);
        self.records.retain(|record| {
            record.standing != Standing::Gone
                || !record.data.is_empty() && now - record.written_at < MEMORY && {
                    gone += 1;
                    gone <= MAX_GONE
                }
        });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: Micros = 1_000_000 * SECOND;

    fn record(id: u64, standing: Standing, written_at: Micros) -> Record {
        Record { id, seat: 7, standing, written_at, as_of: Some(written_at), data: vec![id as u8] }
    }

    fn led_since(written_at: Micros) -> Vec<u8> {
        Roll { born: 9, records: vec![record(1, Standing::Leading, written_at)] }.encode(5)
    }

    #[test]
    fn a_seat_is_free_only_once_its_term_has_run_out() {
        let takes = |now| Roll::at(&led_since(NOON), now).enter(record(2, Standing::Leading, now));
        assert_eq!([takes(NOON + TERM - 1), takes(NOON + TERM)], [false, true]);
    }

    #[test]
    fn a_record_from_a_clock_that_ran_ahead_holds_no_seat_and_vouches_for_no_instant() {
        let roll = Roll::at(&led_since(NOON + 30 * SECOND), NOON);
        assert_eq!((roll.leader(7), roll.records[0].as_of), (None, None));
        assert_eq!(roll.records[0].data, [1]);
    }

    #[test]
    fn only_the_last_few_checkpoints_of_those_who_left_are_kept() {
        let mut roll = Roll::default();
        (1..=9).for_each(|id| assert!(roll.enter(record(id, Standing::Gone, NOON))));
        roll.enter(Record { data: Vec::new(), ..record(10, Standing::Gone, NOON) });
        assert_eq!(Vec::from_iter(roll.records.iter().map(|record| record.id)), [9, 8, 7, 6]);
        roll.enter(record(11, Standing::Leading, NOON + MEMORY));
        assert_eq!(roll.records.len(), 1);
    }

    #[test]
    fn a_damaged_roll_can_always_be_entered_and_read_again() {
        for bytes in crate::fuzz::damaged(&led_since(NOON)).take(20_000) {
            let mut roll = Roll::at(&bytes, NOON);
            roll.enter(record(2, Standing::Assisting, NOON));
            assert_eq!(Roll::at(&roll.encode(5), NOON).records, roll.records);
        }
    }
}
