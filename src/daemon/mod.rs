//! `kedge run`: follows Git, keeps the workers briefed, and answers the commands that steer it.

mod alerts;
mod approvals;
mod beat;
pub mod config;
pub mod control;
mod courier;
mod crew;
mod http;
pub mod lease;
mod outlets;
mod state;
pub mod systemd;
mod tracker;
mod verdicts;
mod webhook;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use config::Config;
use config::{DEFAULT_ADDRESS, Listen};
use control::{LONGEST_WAIT, Request};
pub use crew::Crew;
use http::Door;
use outlets::{Audience, Outlets};
use secrecy::SecretString;
use serde_json::{Value, json};
pub use state::State;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracker::Tracker;
pub use tracker::{Enforced, FindKeys, Tracked};

use crate::reconcile::{Context, Listener};
use crate::report::{Status, metrics, page};
use crate::source::{Source, read_secret};
use kedge_base::problem::Problem;
use kedge_model::{EventKind, FindingKind};
use kedge_sys::socket::Server;

/// After this, steps under way are abandoned. That is safe, since the next start reads their progress from live state.
const TIME_TO_STOP: Duration = Duration::from_secs(5);
const TIME_TO_DELIVER: Duration = Duration::from_secs(2);
/// Pushes that are announced within this time of a fetch for one share the next.
const BETWEEN_PUSHES: Duration = Duration::from_millis(500);

pub struct Daemon {
    context: Arc<Context>,
    outlets: Arc<Outlets>,
    tracker: Tracker,
    crew: Arc<Crew>,
    state: Mutex<State>,
    setup: watch::Sender<Arc<Setup>>,
    pushed: Notify,
    fetching_since: Mutex<Option<Instant>>,
    server: Server,
    door: Option<Door>,
    webhook_door: Option<Door>,
}

/// What a reload replaces.
struct Setup {
    config: Config,
    source: Source,
    webhook_secret: Option<SecretString>,
}

impl Setup {
    fn of(config: Config) -> Result<Arc<Self>, Problem> {
        let webhook_secret = config.webhook.as_ref().map(|webhook| read_secret(&webhook.secret_file)).transpose()?;
        Ok(Arc::new(Self { source: Source::new(config.source.clone(), &config.state_dir)?, webhook_secret, config }))
    }
}

impl Daemon {
    pub fn open(config: Config, find_keys: FindKeys, log: Arc<dyn Listener>) -> Result<Self, Problem> {
        let (outlets, setup) = (Arc::new(Outlets::new(log, Audience::of(&config)?)), Setup::of(config)?);
        let (config, (state_dir, listen, webhook_listen)) = (&setup.config, setup.config.footing());
        // Before any socket, since the journal's lock keeps a second daemon out of the directory.
        let context = Context::on_disk(state_dir, config.journal.bounds(), outlets.clone())?;
        let open =
            |listen: Listen, is_for_webhook| listen.0.map(|address| Door::open(address, is_for_webhook)).transpose();
        let door = match listen {
            Some(listen) => open(listen, false)?,
            // A port that nobody asked for is no reason to leave clusters unwatched.
            None => Door::open(DEFAULT_ADDRESS, false).map(Some).unwrap_or_else(|problem| {
                context.announce(Some("listen"), None, EventKind::Alert { kind: FindingKind::Notice, problem });
                None
            }),
        };
        let crew = Arc::new(Crew::new(context.clone(), config.interval.0));
        Ok(Self {
            webhook_door: open(webhook_listen.unwrap_or(Listen(None)), true)?,
            server: Server::bind(state_dir, control::SOCKET)?,
            tracker: Tracker::new(find_keys, context.clone()),
            state: Mutex::new(State::new(context.clone(), crew.clone(), config.mode, lease::Leases::default())),
            setup: watch::Sender::new(setup.clone()),
            pushed: Notify::new(),
            fetching_since: Mutex::default(),
            context,
            outlets,
            crew,
            door,
        })
    }

    pub async fn run(&self, stop: impl Future<Output = ()>) -> Result<(), Problem> {
        let serve = async |door: &Option<Door>| match door {
            Some(door) => door.serve(self).await,
            None => std::future::pending().await,
        };
        let outcome = tokio::select! {
            () = stop => Ok(()),
            problem = self.server.serve(|request| self.answer(request)) => Err(problem),
            never = serve(&self.door) => match never {},
            never = serve(&self.webhook_door) => match never {},
            never = self.follow() => match never {},
            never = self.tend() => match never {},
        };
        let _ = timeout(TIME_TO_STOP, self.crew.dismiss()).await;
        self.context.journal.flush();
        let _ = timeout(TIME_TO_DELIVER, self.outlets.close()).await;
        outcome
    }

    /// A config that cannot be used whole changes nothing.
    pub fn reload(&self, config: Result<Config, Problem>) {
        let reload = || {
            let config = config?;
            if config.footing() != self.setup().config.footing() {
                return Err(Problem::new("`stateDir` and `listen` change only with a restart"));
            }
            let (audience, setup) = (Audience::of(&config)?, Setup::of(config)?);
            self.outlets.set_audience(audience);
            self.crew.set_interval(setup.config.interval.0);
            self.context.journal.set_bounds(setup.config.journal.bounds());
            self.setup.send_replace(setup.clone());
            Ok(setup.config.mode)
        };
        let kept = |it: Problem| Problem { message: format!("{}; the old config stays in force", it.message), ..it };
        let outcome = reload().map_err(kept);
        self.state().reloaded(outcome);
    }

    pub fn status(&self) -> Status {
        self.state().status()
    }

    /// Where the page is.
    pub fn url(&self) -> Option<String> {
        self.door.as_ref()?.url()
    }

    /// What has gone on for longer than its own timeouts allow, so that only a restart will help.
    fn stall(&self) -> Option<String> {
        let fetching = *self.fetching_since.lock().expect("no holder panics");
        let is_stuck = fetching.is_some_and(|since| since.elapsed() > self.setup().config.source.timeout * 2);
        let part = self.crew.stuck().map(|scope| scope.to_string()).or(is_stuck.then(|| "Git".into()));
        part.map(|part| format!("stuck in reading {part}"))
    }

    fn unreadiness(&self) -> Option<String> {
        match self.state().site() {
            None => Some("no commit is in force".into()),
            Some(_) => (!self.crew.has_looked()).then(|| "live state is yet to be read".into()),
        }
    }

    fn page(&self) -> String {
        let events: Vec<_> = self.context.journal.events().take(page::EVENTS).collect();
        page::render(&self.status(), &events, self.context.clock.now())
    }

    fn metrics(&self) -> String {
        let status = self.status();
        let names = status.report.clusters.iter().map(|cluster| &cluster.name);
        let is_git_reachable = self.state().is_git_reachable();
        let readings = metrics::Readings {
            is_git_reachable,
            is_journal_writable: self.context.journal.trouble().is_none(),
            snapshots: names.filter_map(|name| Some((name.clone(), self.context.snapshots.newest(name)?))).collect(),
            events: self.outlets.counts(),
            undelivered: self.outlets.undelivered(),
        };
        metrics::text(&status, &readings)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    async fn follow(&self) -> Infallible {
        let (mut setups, mut next_push) = (self.setup.subscribe(), Instant::now());
        let fetching = |since| *self.fetching_since.lock().expect("no holder panics") = since;
        loop {
            let setup = setups.borrow_and_update().clone();
            fetching(Some(Instant::now()));
            let is_sound = self.refresh(false).await;
            fetching(None);
            let pushed = async {
                sleep_until(next_push).await;
                self.pushed.notified().await;
            };
            // What fixes a wrong key or a missing repository is no commit, so no push announces it.
            tokio::select! {
                () = setup.source.changed() => {}
                () = pushed => next_push = Instant::now() + BETWEEN_PUSHES,
                _ = setups.changed() => {}
                () = sleep(setup.config.interval.0), if !is_sound => {}
            }
        }
    }

    /// Tells whether the branch's head is in force.
    async fn refresh(&self, wake: bool) -> bool {
        let mut is_sound = false;
        let adopt = |tracked: Tracked| {
            is_sound = tracked.rejected.is_none() && tracked.unreachable.problem().is_none();
            self.outlets.set_site(tracked.enforced.as_ref().map(|enforced| enforced.desired.site.as_str()));
            self.state().adopt(tracked, wake);
        };
        self.tracker.refresh(&self.setup().source, adopt).await;
        self.outlets.tell_forge(|| self.status());
        is_sound
    }

    async fn tend(&self) -> Infallible {
        loop {
            let _ = timeout(self.crew.interval(), self.crew.next_pass()).await;
            self.crew.check();
            self.state().tidy();
            self.context.tend_journal();
            self.outlets.tell_forge(|| self.status());
        }
    }

    async fn answer(&self, request: Request) -> Result<Value, Problem> {
        let journal = &*self.context.journal;
        match request {
            Request::Status => return Ok(json!(self.status())),
            Request::History(selection) => {
                return journal.trouble().map_or_else(|| Ok(json!(selection.from(journal))), Err);
            }
            Request::Sync => drop(self.refresh(true).await),
            Request::Pause => self.state().pause(),
            Request::Resume => self.state().resume(),
            Request::Approve { id } => {
                let is_rewrite = self.state().approve(&id)?;
                if is_rewrite {
                    self.refresh(false).await;
                }
            }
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
