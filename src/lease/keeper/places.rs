//! Which places a process takes, keeps or gives up in a lease.

use std::time::Duration;

use super::Keeper;
use crate::lease::Wish;
use crate::lease::record::{Record, Tenure};

impl Keeper {
    /// A daemon leaves a free lease to whoever leads on the Proxmoxes before it, so that one daemon
    /// gets them all unless it cannot reach some.
    fn defers(&self, wish: &Wish) -> bool {
        let (site, name) = &self.key;
        let standings = self.shared.standings.borrow();
        let is_undecided_or_lost = |earlier: &String| {
            let known = standings.get(&(site.clone(), earlier.clone()));
            known.is_none_or(|(_, standing)| standing.leader.is_some())
        };
        let mut earlier = wish.proxmoxes.iter().take_while(|other| *other != name);
        self.started.elapsed() < wish.duration && earlier.any(is_undecided_or_lost)
    }

    /// Leaves `next` equal to `record` if nothing needs writing.
    pub(super) fn claim_places(
        &self,
        record: &Record,
        next: &mut Record,
        wish: &Wish,
        is_outdated: bool,
    ) {
        let is_daemon = self.shared.pauses.is_some();
        let is_current = self.standing.ahead.is_none();
        let is_paused = is_daemon && next.pauses.pauses.site.is_some();
        let is_free = |slot| self.other(slot, Duration::ZERO, wish).is_none();

        // One that may not write makes room for one that may.
        let leads = wish.leads
            && (is_current || is_paused)
            && (self.is_own(record.leader.as_ref()) || is_free(&self.leader) && !self.defers(wish));
        // After a pause, a daemon stays the writer only until its steps have ended.
        let writes = wish.writes
            && is_current
            && (leads || !is_daemon)
            && (self.is_own(record.writer.as_ref()) || is_free(&self.writer) && !is_paused);

        if leads {
            next.branch = wish.history.branch().map(String::from);
            next.halted = wish.halted.clone();
            self.pause_inherited_halts(record, next, wish);
        }
        if writes {
            let standing = record.commit.as_deref();
            let standing = standing.filter(|_| record.commit != wish.overruled);
            let applied = wish.history.next_record(standing, next.branch.as_deref());
            if applied.is_some() && applied != record.commit {
                next.commit = applied;
                if standing.is_none() {
                    next.undone = record.commit.clone();
                }
            }
        }

        let serial = record.serial + 1;
        let tenure = self.tenure(serial, wish);
        let is_as_wanted = |held: &Option<Tenure>, is_wanted: bool| match held {
            Some(held) if self.is_own(Some(held)) => {
                is_wanted && (&held.commit, held.seconds) == (&tenure.commit, tenure.seconds)
            }
            _ => !is_wanted,
        };
        let is_due = is_outdated
            || self
                .renewed
                .is_none_or(|at| at.elapsed() >= wish.duration / 3);
        if next == record
            && is_as_wanted(&record.leader, leads)
            && is_as_wanted(&record.writer, writes)
            && !(is_due && (leads || writes))
        {
            return;
        }
        next.serial = serial;
        for (place, is_wanted) in [(&mut next.leader, leads), (&mut next.writer, writes)] {
            if is_wanted {
                *place = Some(tenure.clone());
            } else if self.is_own(place.as_ref()) {
                *place = None;
            }
        }
        // Otherwise each command would have to wait for a dead leader's place again.
        if leads && !writes && is_free(&self.writer) {
            next.writer = None;
        }
    }

    fn tenure(&self, serial: u64, wish: &Wish) -> Tenure {
        let identity = &self.shared.identity;
        Tenure {
            name: identity.name.clone(),
            id: identity.id.clone(),
            machine: identity.machine(&wish.desired),
            serial,
            seconds: wish.duration.as_secs_f64().ceil() as u32,
            renewed: self.shared.context.clock.now(),
            commit: wish.history.commit().map(String::from),
        }
    }
}
