//! `kedge run`: follows Git, keeps the workers briefed, and answers the commands that steer it.

pub mod config;
pub mod control;
mod crew;
pub mod lease;
mod state;
mod tracker;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use config::Config;
use control::{LONGEST_WAIT, Request, Status};
pub use crew::Crew;
use serde_json::{Value, json};
use state::State;
use tokio::time::{sleep, timeout};
use tracker::Tracker;
pub use tracker::{FindKeys, Rejected};

use crate::problem::Problem;
use crate::reconcile::{Context, Listener};
use crate::socket::Server;
use crate::source::Source;

/// After this, steps under way are abandoned. That is safe, since the next start reads their progress from live state.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

pub struct Daemon {
    context: Arc<Context>,
    tracker: Tracker,
    crew: Arc<Crew>,
    state: Mutex<State>,
    server: Server,
    interval: Duration,
}

impl Daemon {
    pub fn open(config: Config, find_keys: FindKeys, listener: Arc<dyn Listener>) -> Result<Self, Problem> {
        // First, since the journal's lock keeps a second daemon out of the directory.
        let context = Context::on_disk(&config.state_dir, listener)?;
        let tracker = Tracker::new(Source::new(config.source, &config.state_dir)?, find_keys, context.clone());
        let crew = Arc::new(Crew::new(context.clone(), config.interval.0));
        let state = Mutex::new(State::new(context.clone(), crew.clone(), config.mode));
        let server = Server::bind(&config.state_dir, control::SOCKET)?;
        Ok(Self { context, tracker, crew, state, server, interval: config.interval.0 })
    }

    pub async fn run(&self, stop: impl Future<Output = ()>) -> Result<(), Problem> {
        let outcome = tokio::select! {
            () = stop => Ok(()),
            problem = self.server.serve(|request| self.answer(request)) => Err(problem),
            never = self.follow() => match never {},
            never = self.tend() => match never {},
        };
        let _ = timeout(TIME_TO_STOP, self.crew.dismiss()).await;
        self.context.journal.flush();
        outcome
    }

    pub fn status(&self) -> Status {
        self.state().status()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    async fn follow(&self) -> std::convert::Infallible {
        loop {
            let is_sound = self.refresh(false).await;
            // What mends a wrong key or a missing repository is no commit, so no push announces it.
            tokio::select! {
                () = self.tracker.source.changed() => {}
                () = sleep(self.interval), if !is_sound => {}
            }
        }
    }

    /// Tells whether the branch's head is in force.
    async fn refresh(&self, wake: bool) -> bool {
        let (last_good, mut is_sound) = (self.state().last_good_commit(), false);
        let adopt = |tracked: tracker::Tracked| {
            is_sound = tracked.rejected.is_none() && tracked.unreachable.is_none();
            self.state().adopt(tracked, wake);
        };
        self.tracker.refresh(last_good, adopt).await;
        is_sound
    }

    async fn tend(&self) -> std::convert::Infallible {
        loop {
            let _ = timeout(self.interval, self.crew.next_pass()).await;
            self.crew.check();
            self.state().tidy();
        }
    }

    async fn answer(&self, request: Request) -> Result<Value, Problem> {
        match request {
            Request::Status => return Ok(json!(self.status())),
            Request::History(selection) => return Ok(json!(selection.from(&*self.context.journal))),
            Request::Sync => drop(self.refresh(true).await),
            Request::Pause => self.state().pause(),
            Request::Resume => self.state().resume(),
            Request::Approve { id } => self.state().approve(&id)?,
        }
        let _ = timeout(LONGEST_WAIT, self.takes_effect()).await;
        Ok(json!(self.status()))
    }

    async fn takes_effect(&self) {
        while matches!(self.status(), Status { checking: true, .. } | Status { finishing: true, .. }) {
            let _ = timeout(Duration::from_millis(200), self.crew.next_pass()).await;
        }
    }
}
