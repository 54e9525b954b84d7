//! Keeps one Proxmox's lease: reads it, takes, renews or gives up what the wish calls for, and says
//! how things stand.
//!
//! A holder renews after a third of the lease's duration, and stops writing after two thirds. The
//! last third is for requests that are on their way.

mod commits;
mod pauses;
mod places;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::fence::{Allowance, Fence, Moment};
use super::record::{Record, Tenure};
use super::slot::Slot;
use super::{Shared, Standing, Wish};
use kedge_base::problem::Problem;
use kedge_io::clients::proxmox::Swap;
use kedge_model::{NoLease, ProxmoxSpec};

/// How often a conflict is met by reading again at once.
const TRIES: usize = 4;
/// Waiting out a lost reply would use up the time that the renewal has won.
const LONGEST_SWAP: Duration = Duration::from_secs(10);
/// A process that waits for the lease looks this many times within its duration.
const LOOKS: u32 = 18;

pub struct Keeper {
    shared: Arc<Shared>,
    /// The site and the Proxmox.
    key: (String, String),
    /// The last that Git had, so that a lease can be given up after its Proxmox has left.
    settings: Arc<ProxmoxSpec>,
    started: Instant,
    leader: Slot,
    writer: Slot,
    /// The one with the highest serial so far.
    newest: Record,
    /// The last renewal that was sent, which may have landed though no reply came.
    sent: Option<(u64, Moment)>,
    /// When the last renewal that is known to have landed was sent.
    renewed: Option<Moment>,
    allowance: Option<Allowance>,
    /// When Proxmox last said that the token may not write the lease.
    forbidden: Option<Instant>,
    failing_since: Option<Instant>,
    /// By this process's commit and another: whether the first includes the second.
    ancestry: BTreeMap<(Option<String>, String), bool>,
    standing: Standing,
}

impl Keeper {
    pub fn new(shared: Arc<Shared>, key: (String, String), wish: &Wish) -> Self {
        Self {
            settings: wish.desired.proxmox[&key.1].clone(),
            shared,
            key,
            started: Instant::now(),
            leader: Slot::default(),
            writer: Slot::default(),
            newest: Record::default(),
            sent: None,
            renewed: None,
            allowance: None,
            forbidden: None,
            failing_since: None,
            ancestry: BTreeMap::new(),
            standing: Standing::default(),
        }
    }

    pub async fn keep(mut self, mut asking: watch::Receiver<u64>) {
        loop {
            let request = *asking.borrow_and_update();
            let mut wish = self.shared.wish().expect("a wish starts its keepers");
            let (site, name) = &self.key;
            let is_wanted = wish.desired.site == *site && wish.proxmoxes.contains(name);
            if is_wanted {
                self.settings = wish.desired.proxmox[name].clone();
            } else {
                (wish.leads, wish.writes) = (false, false);
            }
            let is_held = self.is_own(self.leader.holder()) || self.is_own(self.writer.holder());
            if is_wanted || is_held {
                self.round(&wish).await;
                self.shared.standings.send_modify(|standings| {
                    standings.insert(self.key.clone(), (request, self.standing.clone()));
                });
            }
            let _ = timeout(self.rest(&wish), asking.changed()).await;
        }
    }

    /// A holder that wants nothing more has only to renew.
    fn rest(&self, wish: &Wish) -> Duration {
        let poll = wish.duration / LOOKS;
        let is_content = if wish.writes {
            self.standing.fence.is_ok()
        } else {
            self.standing.is_leader
        };
        let until_due = |renewed: Moment| (wish.duration / 3).checked_sub(renewed.elapsed());
        let until_due = self.renewed.and_then(until_due);
        until_due
            .filter(|rest| is_content && !rest.is_zero())
            .unwrap_or(poll)
    }

    async fn round(&mut self, wish: &Wish) {
        if !wish.writes {
            self.allowance = None;
        }
        if let Err(problem) = self.read_and_swap(wish).await {
            self.standing.fence = Err(NoLease::Failed(problem.message));
            self.standing.writer = None;
        }
        // A leader that cannot be seen may be down too, and then nobody else would alert.
        let margin = wish.duration / 3;
        let leader = self.other(&self.leader, margin, wish);
        self.standing.is_leader_at_work = leader.is_some() && self.leader.has_moved();
        self.standing.leader = leader.cloned();
        self.standing.is_leader = self.is_own(self.leader.holder());
    }

    async fn read_and_swap(&mut self, wish: &Wish) -> Result<(), Problem> {
        let client = self.shared.context.proxmox(&self.settings);
        let id = format!("kedge-lease-{}", self.key.0);
        for _ in 0..TRIES {
            let asked = Moment::now(self.shared.context.clock);
            let stored = client.lease(&id).await?;
            let record = stored.as_ref().map(|stored| Record::parse(&stored.text));
            let record = record.transpose().inspect_err(|problem| {
                self.allowance = None;
                self.standing.failure = Some(problem.clone());
            })?;
            let mut record = record.unwrap_or_default();
            let is_outdated = record.serial < self.newest.serial;
            if is_outdated {
                record = self.mend(record, wish).await?;
            }
            self.see(&record);
            self.compare_history(&record, wish).await?;
            let mut next = record.clone();
            let own_pauses = self.merge_pauses(&record, &mut next);
            self.claim_places(&record, &mut next, wish, is_outdated);
            let is_refused = self
                .forbidden
                .is_some_and(|at| at.elapsed() < wish.duration / 3);
            let mut failure = None;
            if next != record && !is_refused {
                if self.sent.is_none_or(|(serial, _)| serial != next.serial) {
                    self.sent = Some((next.serial, asked));
                }
                let swap = client.swap_lease(&id, stored.as_ref(), next.text());
                // The next read shows whether it landed, and its digest keeps a late one harmless.
                let Ok(swapped) = timeout(LONGEST_SWAP, swap).await else {
                    continue;
                };
                match swapped {
                    Ok(Swap::Done) => {
                        self.forbidden = None;
                        self.sent = Some((next.serial, asked));
                        self.see(&next);
                        self.note_written(&next, &own_pauses);
                        record = next;
                    }
                    Ok(Swap::Conflict) => continue,
                    Ok(Swap::Forbidden) => self.forbidden = Some(Instant::now()),
                    Err(error) if error.is_uncertain() => continue,
                    Err(error) => {
                        // A host without quorum still answers reads, so find one that has it.
                        let is_quorate = matches!(client.hosts().await, Ok(Some(_)));
                        failure = Some((Problem::from(error), is_quorate));
                    }
                }
            }
            self.conclude(record, wish, asked, failure);
            return Ok(());
        }
        Err(Problem::new("it keeps changing"))
    }

    fn is_own(&self, tenure: Option<&Tenure>) -> bool {
        tenure.is_some_and(|tenure| tenure.id == self.shared.identity.id)
    }

    /// The other process that may still be using a place.
    fn other<'a>(&self, slot: &'a Slot, margin: Duration, wish: &Wish) -> Option<&'a Tenure> {
        slot.live_holder(margin).filter(|holder| {
            !self.is_own(Some(holder)) && !self.shared.identity.has_outlived(holder, &wish.desired)
        })
    }

    /// A lease that was deleted or restored frees no place, gives none back and forgets no commit.
    /// What it has that would stop this process still does.
    async fn mend(&mut self, read: Record, wish: &Wish) -> Result<Record, Problem> {
        let mut record = Record {
            pauses: read.pauses,
            ..self.newest.clone()
        };
        let foreign = |tenure: Option<Tenure>| tenure.filter(|it| !self.is_own(Some(it)));
        record.leader = foreign(read.leader).or(record.leader);
        record.writer = foreign(read.writer).or(record.writer);
        if let Some(commit) = read.commit
            && !self.includes(&commit, wish).await?
        {
            record.commit = Some(commit);
        }
        Ok(record)
    }

    fn see(&mut self, record: &Record) {
        if record.serial > self.newest.serial {
            self.newest = record.clone();
        }
        self.leader.see(record.leader.as_ref());
        self.writer.see(record.writer.as_ref());
        if !self.is_own(record.writer.as_ref()) && self.forbidden.is_none() {
            self.allowance = None;
        }
        let mut tenures = [&record.leader, &record.writer].into_iter().flatten();
        if let Some((serial, sent)) = self.sent
            && tenures.any(|tenure| self.is_own(Some(tenure)) && tenure.serial == serial)
        {
            self.renewed = Some(sent);
        }
    }

    /// `failure` is why a write failed, and whether Proxmox had quorum then.
    fn conclude(
        &mut self,
        record: Record,
        wish: &Wish,
        asked: Moment,
        failure: Option<(Problem, bool)>,
    ) {
        self.failing_since =
            (failure.as_ref()).map(|_| self.failing_since.unwrap_or(asked.instant));
        let is_lasting = self
            .failing_since
            .is_some_and(|at| at.elapsed() > wish.duration);
        // Lost quorum has an alert of its own.
        let lasting = failure
            .clone()
            .filter(|(_, is_quorate)| *is_quorate && is_lasting);
        self.standing.failure = lasting.map(|(problem, _)| problem);
        self.standing.fence = match self.allowed_since(&record, wish, asked) {
            Ok(since) => {
                let allowed = (since, wish.duration * 2 / 3);
                let allowance = self
                    .allowance
                    .get_or_insert_with(|| Allowance::new(allowed));
                allowance.send_replace(allowed);
                Some(Fence::of(allowance))
                    .filter(Fence::holds)
                    .ok_or(NoLease::NotTaken)
            }
            Err(reason) => {
                // Steps that began under an earlier commit may end while a newer one is recorded.
                if reason != NoLease::NotTaken || !self.is_own(record.writer.as_ref()) {
                    self.allowance = None;
                }
                Err(reason)
            }
        };
        if let (Err(reason @ NoLease::NotTaken), Some((problem, _))) =
            (&mut self.standing.fence, failure)
        {
            *reason = NoLease::Failed(problem.message);
        }
        let own = record.writer.as_ref().filter(|it| self.is_own(Some(it)));
        let writer = own.or(self.other(&self.writer, Duration::ZERO, wish));
        self.standing.writer = writer.cloned();
        self.standing.is_forbidden = self.forbidden.is_some();
        self.standing.recorded_commit = record.commit;
        self.standing.pauses = record.pauses.pauses;
    }

    /// From when this process is known to be the one writer.
    fn allowed_since(&self, record: &Record, wish: &Wish, read: Moment) -> Result<Moment, NoLease> {
        let leader = self.other(&self.leader, Duration::ZERO, wish);
        if let Some(leader) = leader.filter(|_| self.shared.pauses.is_some()) {
            return Err(NoLease::LedBy(leader.name.clone()));
        }
        if let Some(writer) = self.other(&self.writer, Duration::ZERO, wish) {
            return Err(NoLease::HeldBy(writer.name.clone()));
        }
        if let Some(commit) = &self.standing.ahead {
            return Err(NoLease::Behind(commit.clone()));
        }
        if wish.writes && self.forbidden.is_some() {
            return Ok(read);
        }
        // The commit is recorded before anything is written from it.
        let is_recorded = record.writer.as_ref().is_some_and(|writer| {
            self.is_own(Some(writer)) && writer.commit.as_deref() == wish.history.commit()
        });
        self.renewed
            .filter(|_| wish.writes && is_recorded)
            .ok_or(NoLease::NotTaken)
    }
}
