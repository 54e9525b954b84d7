//! The daemon's own state and workers, without its Git, sockets and alerts.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use kedge::daemon::site_lock::SiteLocks;
use kedge::daemon::{AppliedRevision, GitState, State, Workers};
use kedge::lease::{self, History, Identity, Leases};
use kedge::reconcile::{Context, Input};
use kedge::report::Status;
use kedge_base::problem::Problem;
use kedge_model::{Desired, Mode};
use kedge_sops::Keys;
use tokio::task::JoinSet;

use super::witness::Witness;

/// A commit. Without a list of its ancestors, it follows from every other.
#[derive(Clone)]
pub struct Commit {
    pub id: String,
    pub ancestors: Option<Vec<String>>,
}

impl History for Commit {
    fn commit(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn includes<'a>(&'a self, commit: &'a str) -> BoxFuture<'a, Result<bool, Problem>> {
        let ancestors = self.ancestors.as_ref();
        let includes = ancestors.is_none_or(|all| all.iter().any(|it| it == commit));
        Box::pin(std::future::ready(Ok(includes)))
    }
}

/// Dropping it is a kill.
pub struct Process {
    shared: Arc<Shared>,
    _tending: JoinSet<()>,
}

struct Shared {
    workers: Arc<Workers>,
    leases: Arc<Leases>,
    state: Mutex<State>,
}

impl Process {
    /// `watch` hears what the daemon would say after each pass.
    pub fn start(
        context: Arc<Context>,
        identity: Identity,
        (interval, mode): (Duration, Mode),
        keys: Arc<Keys>,
        watch: impl Fn(&Status) + Send + 'static,
    ) -> Self {
        // Labs run side by side, and all have the same addresses.
        static STARTS: AtomicU64 = AtomicU64::new(0);
        let realm = format!(
            "{}-{}/",
            std::process::id(),
            STARTS.fetch_add(1, Ordering::Relaxed)
        );
        // A test that lets years pass would otherwise spend its time on renewals.
        let lease_duration = lease::DEFAULT_DURATION.max(interval / 2);
        let find_keys = Arc::new(move || Ok(Keys::clone(&keys)));
        let workers = Arc::new(Workers::new(context.clone(), interval, find_keys));
        let leases = Leases::of_daemon(context.clone(), identity);
        let state = State::new(
            context,
            workers.clone(),
            (mode, lease_duration),
            (SiteLocks::in_namespace(realm), leases.clone()),
        );
        let shared = Arc::new(Shared {
            workers,
            leases,
            state: Mutex::new(state),
        });
        let mut tending = JoinSet::new();
        tending.spawn(tend(Arc::downgrade(&shared), watch));
        Self {
            shared,
            _tending: tending,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().unwrap()
    }

    pub fn fetch(&self, desired: Arc<Desired>, commit: Commit, parent: Option<String>) {
        let applied = AppliedRevision {
            commit: commit.id.clone(),
            parent,
            summary: String::new(),
            desired,
            history: Arc::new(commit),
        };
        self.state().set_git_state(
            GitState {
                applied: Some(applied),
                ..GitState::default()
            },
            true,
        );
    }

    pub fn status(&self) -> Status {
        self.shared.workers.propagate_panic();
        self.state().status()
    }

    /// As at SIGTERM.
    pub async fn stop(self) {
        let Self { shared, _tending } = self;
        drop(_tending);
        let _ = tokio::time::timeout(Duration::from_secs(5), shared.workers.shutdown()).await;
        let _ = tokio::time::timeout(Duration::from_secs(2), shared.leases.release()).await;
    }
}

/// What the daemon does after each pass, and each look at a lease.
async fn tend(shared: Weak<Shared>, watch: impl Fn(&Status)) {
    let news = |shared: Arc<Shared>| (shared.workers.next_pass(), shared.leases.next_look());
    while let Some((pass, look)) = shared.upgrade().map(news) {
        tokio::select! {
            biased;
            () = pass => {}
            () = look => {}
        }
        let Some(shared) = shared.upgrade() else {
            return;
        };
        let mut state = shared.state.lock().unwrap();
        state.after_pass();
        watch(&state.status());
    }
}

/// A lab's one daemon. The referee hears what it is told, and what it says.
pub struct Daemon {
    pub process: Process,
    desired: Arc<Mutex<Option<Arc<Desired>>>>,
    witness: Witness,
}

impl Daemon {
    pub fn start(
        context: Arc<Context>,
        (interval, mode): (Duration, Mode),
        keys: Arc<Keys>,
        witness: Witness,
    ) -> Self {
        let desired = Arc::<Mutex<Option<Arc<Desired>>>>::default();
        let (watcher, watched) = (witness.clone(), desired.clone());
        let watch = move |status: &Status| {
            watcher.watch(status, watched.lock().unwrap().as_ref().unwrap());
        };
        let identity = Identity::new("the daemon".into(), Some("bastion".into()));
        let process = Process::start(context, identity, (interval, mode), keys, watch);
        witness.declare(|declared| declared.stopped = None);
        if mode == Mode::Observe || process.status().paused {
            witness.stop_writes(Duration::ZERO);
        }
        Self {
            process,
            desired,
            witness,
        }
    }

    pub fn push(
        &self,
        Input {
            desired, commit, ..
        }: Input,
        parent: Option<String>,
    ) {
        let before = self.desired.lock().unwrap().replace(desired.clone());
        self.witness.follow_git(before.as_deref(), &desired);
        let commit = Commit {
            id: commit.unwrap(),
            ancestors: None,
        };
        self.process.fetch(desired, commit, parent);
    }

    pub fn status(&self) -> Status {
        self.process.status()
    }

    pub fn approve(&self, id: &str) -> bool {
        let shown = self.status().report;
        let is_approved = self.process.state().approve(id, false).is_ok();
        self.witness.consent(
            shown
                .changes
                .iter()
                .filter(|change| change.id.as_deref() == Some(id)),
        );
        is_approved
    }

    pub fn pause(&self) {
        self.process.state().pause(None, None).unwrap();
        // A step under way ends first, and the daemon says when it has.
        self.witness.stop_writes(Duration::from_secs(600));
    }

    pub fn resume(&self) {
        match self.status() {
            // Only the leader lifts a halt.
            Status {
                paused: false,
                standby: true,
                ..
            } => return assert!(self.process.state().resume(None).is_err()),
            Status {
                paused: true,
                mode: Mode::Observe,
                ..
            } => {}
            Status { paused: true, .. } => self.witness.declare(|declared| declared.stopped = None),
            _ => self.witness.declare(|declared| declared.halted_at = None),
        }
        self.process.state().resume(None).unwrap();
    }
}
