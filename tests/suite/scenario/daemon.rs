//! The daemon's own state and workers, without its Git, sockets and alerts.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use kedge::daemon::site_lock::SiteLocks;
use kedge::daemon::{AppliedRevision, GitState, State, Workers};
use kedge::reconcile::{Context, Input};
use kedge::report::Status;
use kedge_model::{Desired, Mode};
use tokio::task::JoinSet;

use super::witness::Witness;

/// Dropping it is a kill.
pub struct Daemon {
    shared: Arc<Shared>,
    _tending: JoinSet<()>,
}

struct Shared {
    crew: Arc<Workers>,
    state: Mutex<State>,
    desired: Mutex<Option<Arc<Desired>>>,
    witness: Witness,
}

impl Daemon {
    pub fn start(context: Arc<Context>, interval: Duration, mode: Mode, witness: Witness) -> Self {
        // Labs run side by side, and all have the same addresses.
        static STARTS: AtomicU64 = AtomicU64::new(0);
        let realm = format!(
            "{}-{}/",
            std::process::id(),
            STARTS.fetch_add(1, Ordering::Relaxed)
        );
        let crew = Arc::new(Workers::new(context.clone(), interval));
        let state = State::new(context, crew.clone(), mode, SiteLocks::in_namespace(realm));
        witness.declare(|declared| declared.stopped = None);
        if mode == Mode::Observe || state.status().paused {
            witness.stop_writes(Duration::ZERO);
        }
        let shared = Arc::new(Shared {
            crew,
            state: Mutex::new(state),
            desired: Mutex::default(),
            witness,
        });
        let mut tending = JoinSet::new();
        tending.spawn(tend(Arc::downgrade(&shared)));
        Self {
            shared,
            _tending: tending,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().unwrap()
    }

    pub fn push(
        &self,
        Input {
            desired, commit, ..
        }: Input,
        parent: Option<String>,
    ) {
        let before = self.shared.desired.lock().unwrap().replace(desired.clone());
        self.shared.witness.follow_git(before.as_deref(), &desired);
        let applied = AppliedRevision {
            commit: commit.unwrap(),
            parent,
            summary: String::new(),
            desired,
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
        self.shared.crew.propagate_panic();
        self.state().status()
    }

    pub fn approve(&self, id: &str) -> bool {
        let shown = self.status().report;
        let is_approved = self.state().approve(id).is_ok();
        self.shared.witness.consent(
            shown
                .changes
                .iter()
                .filter(|change| change.id.as_deref() == Some(id)),
        );
        is_approved
    }

    pub fn pause(&self) {
        self.state().pause();
        // A step under way ends first, and the daemon says when it has.
        self.shared.witness.stop_writes(Duration::from_secs(600));
    }

    pub fn resume(&self) {
        match self.status() {
            Status {
                paused: true,
                mode: Mode::Observe,
                ..
            } => {}
            Status { paused: true, .. } => self
                .shared
                .witness
                .declare(|declared| declared.stopped = None),
            _ => self
                .shared
                .witness
                .declare(|declared| declared.halted_at = None),
        }
        self.state().resume();
    }
}

/// What the daemon does after each pass. The referee hears what it would say then.
async fn tend(shared: Weak<Shared>) {
    while let Some(next_pass) = shared.upgrade().map(|shared| shared.crew.next_pass()) {
        next_pass.await;
        let Some(shared) = shared.upgrade() else {
            return;
        };
        let mut state = shared.state.lock().unwrap();
        state.after_pass();
        shared.witness.watch(
            &state.status(),
            shared.desired.lock().unwrap().as_ref().unwrap(),
        );
    }
}
