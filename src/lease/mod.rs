//! The right to write, which one process holds at a time however many machines run kedge. Each
//! Proxmox has a lease, and a task here keeps it. docs/standby.md has the rules.

pub mod command;
mod fence;
mod identity;
mod keeper;
mod record;
mod slot;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use fence::Fence;
use futures::future::{BoxFuture, join_all};
pub use identity::Identity;
use keeper::Keeper;
pub use record::{Tenure, ascii_json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::reconcile::Context;
use kedge_base::problem::Problem;
use kedge_model::{Desired, NoLease, Pauses, Scope, SharedPauses};

/// How long a lease must stay unchanged before another process takes it.
pub const DEFAULT_DURATION: Duration = Duration::from_secs(90);
/// How long a pass waits to hear of its lease. After that it only observes.
const PATIENCE: Duration = Duration::from_secs(15);

/// The commit that a process works from, and what came before it.
pub trait History: Send + Sync {
    /// None for a working tree that is in no repository.
    fn commit(&self) -> Option<&str>;
    /// The branch that a daemon follows.
    fn branch(&self) -> Option<&str> {
        None
    }
    fn includes<'a>(&'a self, commit: &'a str) -> BoxFuture<'a, Result<bool, Problem>>;
    /// What to record as applied, given what is recorded and the daemons' branch.
    fn next_record(&self, _recorded: Option<&str>, _branch: Option<&str>) -> Option<String> {
        self.commit().map(String::from)
    }
}

/// What a process wants of the leases.
#[derive(Clone)]
pub struct Wish {
    pub desired: Arc<Desired>,
    pub history: Arc<dyn History>,
    /// The Proxmoxes whose leases concern it.
    pub proxmoxes: BTreeSet<String>,
    /// To be the daemon that the others stand by for.
    pub leads: bool,
    pub writes: bool,
    /// A recorded commit that a person has agreed to leave behind.
    pub overruled: Option<String>,
    /// The clusters with a halt that only this machine's journal holds.
    pub halted: BTreeSet<String>,
    pub duration: Duration,
}

/// What the last look at one lease has shown.
#[derive(Clone)]
pub struct Standing {
    pub fence: Result<Fence, NoLease>,
    pub is_leader: bool,
    /// Another daemon, for as long as it is seen to renew.
    pub leader: Option<Tenure>,
    /// That daemon is not just what this one left before its machine rebooted.
    pub is_leader_at_work: bool,
    /// Whoever may be writing, this process too.
    pub writer: Option<Tenure>,
    /// The leader's commit comes before this process's.
    pub is_leader_behind: bool,
    /// The recorded commit, if this process's does not follow from it.
    pub ahead: Option<String>,
    pub recorded_commit: Option<String>,
    pub pauses: Pauses,
    /// The token may not write the lease, so only this machine's lock keeps others out.
    pub is_forbidden: bool,
    /// Why writing it has failed for longer than it lasts.
    pub failure: Option<Problem>,
}

impl Default for Standing {
    fn default() -> Self {
        Self {
            fence: Err(NoLease::NotTaken),
            is_leader: false,
            leader: None,
            is_leader_at_work: false,
            writer: None,
            is_leader_behind: false,
            ahead: None,
            recorded_commit: None,
            pauses: Pauses::default(),
            is_forbidden: false,
            failure: None,
        }
    }
}

/// Dropping it abandons the leases, as a kill would.
pub struct Leases {
    shared: Arc<Shared>,
    keepers: Mutex<(BTreeMap<SiteAndProxmox, Asking>, JoinSet<()>)>,
}

type SiteAndProxmox = (String, String);

/// Counts the requests for a fresh look at one lease.
type Asking = watch::Sender<u64>;

struct Shared {
    context: Arc<Context>,
    identity: Identity,
    /// A daemon shares its pauses. A command has none.
    pauses: Option<Mutex<SharedPauses>>,
    wish: Mutex<Option<Wish>>,
    /// By site and Proxmox, each with the last request that it answers.
    standings: watch::Sender<BTreeMap<(String, String), (u64, Standing)>>,
}

impl Shared {
    fn wish(&self) -> Option<Wish> {
        self.wish.lock().expect("no holder panics").clone()
    }

    fn pauses(&self) -> Option<MutexGuard<'_, SharedPauses>> {
        let pauses = self.pauses.as_ref()?;
        Some(pauses.lock().expect("no holder panics"))
    }
}

impl Leases {
    pub fn of_daemon(context: Arc<Context>, identity: Identity) -> Arc<Self> {
        Self::new(context, identity, Some(Mutex::default()))
    }

    fn new(
        context: Arc<Context>,
        identity: Identity,
        pauses: Option<Mutex<SharedPauses>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: Arc::new(Shared {
                context,
                identity,
                pauses,
                wish: Mutex::default(),
                standings: watch::Sender::default(),
            }),
            keepers: Mutex::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.shared.identity.name
    }

    pub fn is_own(&self, tenure: &Tenure) -> bool {
        tenure.id == self.shared.identity.id
    }

    /// Every lease is looked at again at once.
    pub fn set_wish(&self, wish: Wish) {
        let (keepers, tasks) = &mut *self.keepers.lock().expect("no holder panics");
        *self.shared.wish.lock().expect("no holder panics") = Some(wish.clone());
        for name in &wish.proxmoxes {
            let key = (wish.desired.site.clone(), name.clone());
            keepers.entry(key.clone()).or_insert_with(|| {
                let asking = Asking::default();
                let keeper = Keeper::new(self.shared.clone(), key, &wish);
                tasks.spawn(keeper.keep(asking.subscribe()));
                asking
            });
        }
        for asking in keepers.values() {
            asking.send_modify(|asked| *asked += 1);
        }
        if let Some(ended) = tasks.try_join_next() {
            ended.expect("a keeper does not panic");
        }
    }

    pub fn wants_to_write(&self) -> bool {
        self.shared.wish().is_some_and(|wish| wish.writes)
    }

    /// Reads or changes a daemon's pauses. The leases take a change up with the next wish.
    pub fn with_pauses<T>(&self, edit: impl FnOnce(&mut SharedPauses) -> T) -> T {
        edit(&mut self.shared.pauses().expect("only a daemon has pauses"))
    }

    /// By Proxmox. None until it has been looked at.
    pub fn standings(&self) -> BTreeMap<String, Option<Standing>> {
        let Some(wish) = self.shared.wish() else {
            return BTreeMap::new();
        };
        let standings = self.shared.standings.borrow();
        let standing = |name: &String| {
            let known = standings.get(&(wish.desired.site.clone(), name.clone()));
            (name.clone(), known.map(|(_, standing)| standing.clone()))
        };
        wish.proxmoxes.iter().map(standing).collect()
    }

    /// The daemon that this one stands by for.
    pub fn other_leader(&self) -> Option<Tenure> {
        let standings: Vec<_> = self.standings().into_values().flatten().collect();
        if standings.iter().any(|standing| standing.is_leader) {
            return None;
        }
        standings.into_iter().find_map(|standing| standing.leader)
    }

    pub fn is_other_leader_at_work(&self) -> bool {
        let mut standings = self.standings().into_values().flatten();
        self.other_leader().is_some() && standings.any(|it| it.is_leader_at_work)
    }

    /// Ends when a lease has next been looked at.
    pub fn next_look(&self) -> impl Future<Output = ()> + use<> {
        let mut standings = self.shared.standings.subscribe();
        async move { drop(standings.changed().await) }
    }

    /// Whether a pass that begins now may write. It reads the lease again, because a machine that
    /// was frozen cannot tell from its clocks. A cluster with no VMs goes by the first Proxmox.
    pub async fn fence(&self, scope: &Scope) -> Result<Fence, NoLease> {
        let wish = self.shared.wish().ok_or(NoLease::NotTaken)?;
        let own = scope.proxmox(&wish.desired).map(|proxmox| &proxmox.name);
        let Some(name) = own.or(wish.desired.proxmox.keys().next()) else {
            return Ok(Fence::open());
        };
        if !wish.proxmoxes.contains(name) {
            return Err(NoLease::NotTaken);
        }
        let key = (wish.desired.site.clone(), name.clone());
        let known = self.shared.standings.borrow().get(&key).cloned();
        let standing = match known {
            Some((_, standing)) if !wish.writes => standing,
            _ => self.look(key).await,
        };
        let fence = standing.fence?;
        // The pause was given on another daemon, and this pass's input is yet to learn of it.
        if (self.shared.pauses()).is_some_and(|pauses| pauses.own.covers(scope)) {
            return Err(NoLease::NotTaken);
        }
        Ok(fence)
    }

    /// Gives every lease as it stands after this call.
    pub async fn look_at_all(&self) -> BTreeMap<String, Standing> {
        let Some(wish) = self.shared.wish() else {
            return BTreeMap::new();
        };
        let look = async |name: &String| {
            let key = (wish.desired.site.clone(), name.clone());
            (name.clone(), self.look(key).await)
        };
        join_all(wish.proxmoxes.iter().map(look))
            .await
            .into_iter()
            .collect()
    }

    async fn look(&self, key: (String, String)) -> Standing {
        let mut request = 0;
        self.keepers.lock().expect("no holder panics").0[&key].send_modify(|asked| {
            *asked += 1;
            request = *asked;
        });
        let mut standings = self.shared.standings.subscribe();
        let answer =
            standings.wait_for(|all| all.get(&key).is_some_and(|(last, _)| *last >= request));
        match timeout(PATIENCE, answer).await {
            Ok(Ok(all)) => all[&key].1.clone(),
            _ => Standing {
                fence: Err(NoLease::Failed("Proxmox has not answered".into())),
                ..Standing::default()
            },
        }
    }

    /// Gives the leases up, so that another process need not wait for them.
    pub async fn release(&self) {
        let Some(wish) = self.shared.wish() else {
            return;
        };
        self.set_wish(Wish {
            leads: false,
            writes: false,
            ..wish
        });
        self.look_at_all().await;
    }
}
