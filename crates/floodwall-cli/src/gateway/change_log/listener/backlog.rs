//! Commits that were read but are not yet invalidated, and how far those that are reach. Pure.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::note::Coverage;
use crate::gateway::change_log::effects::Effects;

/// Past this, the effects of all that wait become one, which is bounded.
const MAX_BYTES: usize = 32 << 20;
const MAX_MARKS: usize = 200_000;
const MAX_MILESTONES: usize = 256;
/// A commit nearly always shows within this time, so it is asked about without a pause.
const IMMINENT: Duration = Duration::from_millis(1);
/// Older ones are asked about only this often, so that a pile of them does not slow the new.
const SLOW: Duration = Duration::from_millis(50);

/// The coverage that holds once all earlier work is done, and includes each commit before `as_of`.
#[derive(Clone)]
pub struct Milestone {
    pub coverage: Coverage,
    pub as_of: Instant,
}

/// Numbers the pieces of work in the order of their arrival.
pub type Serial = u64;

struct Waiting<Mark> {
    serial: Serial,
    since: Instant,
    marks: Vec<Arc<Mark>>,
    effects: Effects,
}

/// A question for the database: which of these commits are visible?
pub struct Question<Mark> {
    /// In order, once for each mark.
    pub serials: Vec<Serial>,
    pub marks: Vec<Arc<Mark>>,
}

pub struct Backlog<Mark> {
    /// Those not yet known to be visible, in order.
    waiting: Vec<Waiting<Mark>>,
    bytes: usize,
    marks: usize,
    unfinished: BTreeSet<Serial>,
    next: Serial,
    /// Each comes after the work that is numbered below it.
    milestones: VecDeque<(Serial, Milestone)>,
    has_news: bool,
    asked_at: Instant,
    asked_all_at: Instant,
}

impl<Mark> Backlog<Mark> {
    pub fn new(now: Instant) -> Self {
        Self {
            waiting: Vec::new(),
            bytes: 0,
            marks: 0,
            unfinished: BTreeSet::new(),
            next: 0,
            milestones: VecDeque::new(),
            has_news: false,
            asked_at: now,
            asked_all_at: now,
        }
    }

    /// Later milestones wait until it is [finished](Self::finish).
    pub fn begin(&mut self) -> Serial {
        self.unfinished.insert(self.next);
        self.next += 1;
        self.next - 1
    }

    pub fn finish(&mut self, serial: Serial) {
        self.unfinished.remove(&serial);
    }

    pub fn add_commit(&mut self, mark: Mark, effects: Effects, now: Instant) {
        let serial = self.begin();
        (self.bytes, self.marks, self.has_news) =
            (self.bytes + effects.bytes(), self.marks + 1, true);
        self.waiting.push(Waiting { serial, since: now, marks: vec![Arc::new(mark)], effects });
        if self.bytes > MAX_BYTES {
            self.merge_all();
        }
    }

    /// The earliest serial stands for them all, and holds back the same milestones.
    fn merge_all(&mut self) {
        let Some((first, rest)) = self.waiting.split_first_mut() else { return };
        for other in rest {
            first.marks.append(&mut other.marks);
            first.effects.merge(std::mem::take(&mut other.effects));
            self.unfinished.remove(&other.serial);
        }
        self.bytes = first.effects.bytes();
        self.waiting.truncate(1);
    }

    pub fn is_full(&self) -> bool {
        self.marks > MAX_MARKS
    }

    /// How long after the last question the next is due. `None` if nothing waits.
    fn pause(&self) -> Option<Duration> {
        let age = self.asked_at.saturating_duration_since(self.waiting.last()?.since);
        Some(if self.has_news || age < IMMINENT { Duration::ZERO } else { (age / 4).min(SLOW) })
    }

    pub fn next_question_at(&self) -> Option<Instant> {
        Some(self.asked_at + self.pause()?)
    }

    pub fn ask(&mut self, now: Instant) -> Option<Question<Mark>> {
        self.next_question_at().filter(|due| *due <= now)?;
        let young = self.waiting.partition_point(|it| it.since + SLOW < self.asked_at);
        let asks_all = now - self.asked_all_at >= SLOW || young == self.waiting.len();
        if asks_all {
            self.asked_all_at = now;
        }
        (self.asked_at, self.has_news) = (now, false);
        let asked = self.waiting[if asks_all { 0 } else { young }..].iter();
        let (serials, marks) =
            asked.flat_map(|it| it.marks.iter().map(|mark| (it.serial, mark.clone()))).unzip();
        Some(Question { serials, marks })
    }

    /// Gives up those that are visible. Each is still to be [finished](Self::finish).
    pub fn release(&mut self, serials: &[Serial], are_visible: &[bool]) -> Vec<(Serial, Effects)> {
        let Some(first) = serials.first() else { return Vec::new() };
        let is_visible = |it: &mut Waiting<Mark>| {
            let asked = serials.partition_point(|serial| *serial < it.serial)
                ..serials.partition_point(|serial| *serial <= it.serial);
            // One that has gained marks since the question waits for the next.
            asked.len() == it.marks.len()
                && are_visible.get(asked).is_some_and(|all| !all.contains(&false))
        };
        let from = self.waiting.partition_point(|it| it.serial < *first);
        let released = self.waiting.extract_if(from.., is_visible).map(|it| {
            (self.bytes, self.marks) =
                (self.bytes - it.effects.bytes(), self.marks - it.marks.len());
            (it.serial, it.effects)
        });
        released.collect()
    }

    pub fn add_milestone(&mut self, milestone: Milestone) {
        self.milestones.truncate(MAX_MILESTONES - 1);
        self.milestones.push_back((self.next, milestone));
    }

    /// The last of those that have been reached since the previous call.
    pub fn take_reached(&mut self) -> Option<Milestone> {
        let done_below = self.unfinished.first().copied().unwrap_or(self.next);
        let reached = self.milestones.partition_point(|(after, _)| *after <= done_below);
        self.milestones.drain(..reached).next_back().map(|(_, milestone)| milestone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::change_log::event::Position;

    /// Commits 0 to 2, each with its number as its mark, and a milestone after each.
    fn three_commits(now: Instant) -> Backlog<u64> {
        let mut backlog = Backlog::new(now);
        for commit in 0..3 {
            backlog.add_commit(commit, Effects::default(), now);
            let position = Position { history: "log".into(), offset: (0, commit) };
            let coverage = Coverage { position, caches: Arc::default() };
            backlog.add_milestone(Milestone { coverage, as_of: now });
        }
        backlog
    }

    fn answer(backlog: &mut Backlog<u64>, question: Question<u64>, visible: &[u64]) -> Vec<Serial> {
        let answers = Vec::from_iter(question.marks.iter().map(|mark| visible.contains(mark)));
        backlog.release(&question.serials, &answers).into_iter().map(|(serial, _)| serial).collect()
    }

    fn reached(backlog: &mut Backlog<u64>) -> Option<u64> {
        backlog.take_reached().map(|milestone| milestone.coverage.position.offset.1)
    }

    #[test]
    fn a_stuck_commit_holds_back_the_checkpoint_and_no_other_commit() {
        let now = Instant::now();
        let mut backlog = three_commits(now);
        let question = backlog.ask(now).unwrap();
        assert_eq!(answer(&mut backlog, question, &[0, 2]), [0, 2]);
        assert_eq!(reached(&mut backlog), None);
        [0, 2].into_iter().for_each(|serial| backlog.finish(serial));
        assert_eq!(reached(&mut backlog), Some(0));
        let question = backlog.ask(now).unwrap();
        assert_eq!(answer(&mut backlog, question, &[1]), [1]);
        backlog.finish(1);
        assert_eq!((reached(&mut backlog), backlog.next_question_at()), (Some(2), None));
    }

    #[test]
    fn merged_commits_wait_for_all_their_marks() {
        let now = Instant::now();
        let mut backlog = three_commits(now);
        let asked_before = backlog.ask(now).unwrap();
        backlog.merge_all();
        assert_eq!(answer(&mut backlog, asked_before, &[0]), [0; 0]);
        let question = backlog.ask(now).unwrap();
        assert_eq!(answer(&mut backlog, question, &[0, 1]), [0; 0]);
        let question = backlog.ask(now).unwrap();
        assert_eq!(answer(&mut backlog, question, &[0, 1, 2]), [0]);
        backlog.finish(0);
        assert_eq!(reached(&mut backlog), Some(2));
    }

    #[test]
    fn a_new_commit_is_asked_about_at_once_and_without_the_old_ones() {
        let start = Instant::now();
        let (mut backlog, later) = (three_commits(start), start + 100 * SLOW);
        assert_eq!(backlog.ask(later).unwrap().serials, [0, 1, 2]);
        assert_eq!(backlog.next_question_at(), Some(later + SLOW));
        backlog.add_commit(3, Effects::default(), later);
        assert_eq!(backlog.ask(later).unwrap().serials, [3]);
        assert_eq!(backlog.ask(later + SLOW).unwrap().serials, [0, 1, 2, 3]);
    }
}
