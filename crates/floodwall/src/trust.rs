//! Why, and until when, a local copy can be believed.

use crate::clock::Micros;
use arc_swap::ArcSwap;
use smallvec::SmallVec;
use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

/// Redis may know better by now. Good only for `stale_if_error`.
pub(crate) const LAPSED: Micros = -1;
/// Known to be invalidated. Good for nothing.
pub(crate) const REVOKED: Micros = Micros::MIN;

/// Until when something can be believed. A link's is its word that it has passed on every push, and
/// each heartbeat extends it.
pub(crate) struct Trust(AtomicI64);

impl Trust {
    pub fn new(until: Micros) -> Arc<Self> {
        Arc::new(Self(AtomicI64::new(until)))
    }

    #[inline]
    pub fn until(&self) -> Micros {
        self.0.load(Ordering::Acquire)
    }

    /// Has no effect once the trust has ended.
    pub fn extend(&self, until: Micros) {
        let unless_ended = |old| (old != LAPSED).then_some(until);
        let _ = self.0.fetch_update(Ordering::AcqRel, Ordering::Acquire, unless_ended);
    }

    pub fn end(&self) {
        self.set(LAPSED);
    }

    pub fn set(&self, until: Micros) {
        self.0.store(until, Ordering::Release);
    }
}

/// What vouches for something read from Redis.
#[derive(Clone)]
pub(crate) enum ReadTrust {
    /// The link that read it, which would push a change.
    Tracked(Arc<Trust>),
    /// Nothing would tell us of a change, so it is believed for a fixed time.
    Until(Micros),
}

impl ReadTrust {
    pub fn is_tracked(&self) -> bool {
        matches!(self, Self::Tracked(_))
    }

    pub fn until(&self) -> Micros {
        match self {
            Self::Tracked(trust) => trust.until(),
            Self::Until(until) => *until,
        }
    }

    pub fn same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tracked(ours), Self::Tracked(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Until(ours), Self::Until(theirs)) => ours == theirs,
            _ => false,
        }
    }
}

/// The state of an entry and its tags in Redis. While it is unchanged, nothing invalidated the key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct EntryVersion {
    pub id: u64,
    pub stamp: u64,
}

/// This process's copy of a tag. The local copies of entries point at it, so one store revokes
/// them all.
pub(crate) struct Tag {
    own: Arc<Trust>,
    link: Option<Arc<Trust>>,
    /// It mirrors nothing in Redis, and knows only of this process's invalidations.
    is_local: bool,
}

impl Tag {
    pub fn new(until: Micros, link: Option<Arc<Trust>>, is_local: bool) -> Arc<Self> {
        Arc::new(Self { own: Trust::new(until), link, is_local })
    }

    pub fn rests_on(&self, link: Option<&Arc<Trust>>) -> bool {
        self.link.as_ref().map(Arc::as_ptr) == link.map(Arc::as_ptr)
    }

    pub fn is_revoked(&self) -> bool {
        self.own.until() == REVOKED
    }

    fn trusts(&self) -> impl Iterator<Item = &Arc<Trust>> {
        std::iter::once(&self.own).chain(&self.link)
    }

    pub fn holds_at(&self, now: Micros) -> bool {
        self.trusts().all(|trust| now < trust.until())
    }

    pub fn set(&self, until: Micros) {
        self.own.set(until);
    }
}

pub(crate) type TagCopies = SmallVec<[Arc<Tag>; 1]>;

/// Everything that a copy's validity rests on. Copies share one where they can.
///
/// What a hit reads comes last, a cache line away from the `Arc`'s count, which each store changes.
#[repr(C)]
pub(crate) struct Validity {
    pub trust: ReadTrust,
    pub tags: TagCopies,
    /// Set for a private load, whose value Redis cannot give back.
    pub version: Option<EntryVersion>,
    /// The distinct trusts behind `trust` and `tags`, laid out for a hit: as a rule there are two.
    first: [Arc<Trust>; 2],
    rest: Box<[Arc<Trust>]>,
}

impl Validity {
    pub fn new(trust: ReadTrust, tags: TagCopies, version: Option<EntryVersion>) -> Arc<Self> {
        let own = match &trust {
            ReadTrust::Tracked(trust) => trust.clone(),
            ReadTrust::Until(until) => Trust::new(*until),
        };
        let of_tags = tags.iter().flat_map(|tag| tag.trusts());
        let mut others = of_tags.filter(|trust| !Arc::ptr_eq(trust, &own)).cloned();
        let second = others.next().unwrap_or_else(|| own.clone());
        Arc::new(Self { rest: others.collect(), first: [own, second], trust, tags, version })
    }

    /// For a copy loaded without Redis, of which no push will come: it ends with the `outage`.
    pub fn alone(until: Micros, outage: Arc<Trust>, tags: TagCopies) -> Arc<Self> {
        let rest = tags.iter().flat_map(|tag| tag.trusts()).cloned().collect();
        let (first, trust) = ([Trust::new(until), outage], ReadTrust::Until(until));
        Arc::new(Self { first, rest, trust, tags, version: None })
    }

    /// Whether the copy was loaded without Redis.
    pub fn is_alone(&self) -> bool {
        self.tags.first().is_some_and(|tag| tag.is_local)
    }

    #[inline(always)]
    pub fn until(&self) -> Micros {
        let until = self.first[0].until().min(self.first[1].until());
        if self.rest.is_empty() { until } else { until.min(self.rest_until()) }
    }

    fn rest_until(&self) -> Micros {
        self.rest.iter().fold(Micros::MAX, |until, trust| until.min(trust.until()))
    }
}

/// A link with no tracking needs a new validity after each heartbeat, so only the newest are kept.
const UNTRACKED_KEPT: usize = 16;

/// The validities that the copies of one cache share.
pub(crate) struct Validities {
    none: Arc<Validity>,
    /// One for each link, for all the copies that have no tag but `clear`. The newest comes first.
    common: ArcSwap<Vec<Arc<Validity>>>,
}

impl Validities {
    pub fn new() -> Self {
        let none = Validity::new(ReadTrust::Until(LAPSED), TagCopies::new(), None);
        Self { none, common: ArcSwap::default() }
    }

    /// For a value that is handed to a caller and not kept.
    pub fn none(&self) -> Arc<Validity> {
        self.none.clone()
    }

    pub fn of(
        &self,
        trust: &ReadTrust,
        tags: &TagCopies,
        version: Option<EntryVersion>,
    ) -> Arc<Validity> {
        let new = || Validity::new(trust.clone(), tags.clone(), version);
        let ([clear_tag], None) = (&tags[..], version) else { return new() };
        let common = self.common.load();
        let same_tag = |known: &Validity| Arc::ptr_eq(&known.tags[0], clear_tag);
        if let Some(known) = common.iter().find(|it| it.trust.same(trust) && same_tag(it)) {
            return known.clone();
        }
        let (new, others) = (new(), common.iter().enumerate());
        let others = others.filter_map(|(age, it)| {
            let is_of_use = it.trust.is_tracked() || age < UNTRACKED_KEPT;
            (same_tag(it) && it.trust.until() != LAPSED && is_of_use).then_some(it)
        });
        // Of two that are added at once, one may be lost. It is then made again.
        self.common.store(Arc::new([&new].into_iter().chain(others).cloned().collect()));
        new
    }
}
