//! `kedge run`: follows Git, gives the workers their input, and answers the commands that control
//! it.

mod alerts;
mod approvals;
mod backups;
mod commit_status;
pub mod config;
pub mod control;
mod delivery;
mod git_tracker;
mod http;
mod leadership;
mod sinks;
pub mod site_lock;
mod state;
pub mod systemd;
mod ticker;
mod webhook;
mod workers;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use config::Config;
use config::{DEFAULT_ADDRESS, Listen};
use control::{LONGEST_WAIT, Request};
use futures::future::select;
use git_tracker::GitTracker;
pub use git_tracker::{AppliedRevision, FindKeys, GitState};
use http::HttpListener;
use secrecy::SecretString;
use serde_json::{Value, json};
use sinks::{EventSinks, Receivers};
pub use state::State;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
pub use workers::Workers;

use crate::backups::Backups;
use crate::lease::{Identity, Leases};
use crate::reconcile::{Context, Listener};
use crate::report::{Status, metrics, page};
use crate::source::{Source, read_secret};
use kedge_base::problem::Problem;
use kedge_model::{EventKind, FindingKind, Mode, Scope};
use kedge_sys::socket::Server;

/// After this, steps under way are abandoned. That is safe, since the next start reads their
/// progress from live state.
const TIME_TO_STOP: Duration = Duration::from_secs(5);
const TIME_TO_DELIVER: Duration = Duration::from_secs(2);
/// Pushes that are announced within this time of a fetch for one share the next.
const BETWEEN_PUSHES: Duration = Duration::from_millis(500);

pub struct Daemon {
    context: Arc<Context>,
    sinks: Arc<EventSinks>,
    tracker: GitTracker,
    find_keys: FindKeys,
    workers: Arc<Workers>,
    leases: Arc<Leases>,
    state: Mutex<State>,
    setup: watch::Sender<Arc<Setup>>,
    pushed: Notify,
    fetching_since: Mutex<Option<Instant>>,
    server: Server,
    listener: Option<HttpListener>,
    webhook_listener: Option<HttpListener>,
}

/// What a reload replaces.
struct Setup {
    config: Config,
    source: Source,
    webhook_secret: Option<SecretString>,
}

impl Setup {
    fn of(config: Config) -> Result<Arc<Self>, Problem> {
        let webhook_secret = config
            .webhook
            .as_ref()
            .map(|webhook| read_secret(&webhook.secret_file))
            .transpose()?;
        Ok(Arc::new(Self {
            source: Source::new(config.source.clone(), &config.state_dir)?,
            webhook_secret,
            config,
        }))
    }
}

impl Daemon {
    pub fn open(
        config: Config,
        find_keys: FindKeys,
        log: Arc<dyn Listener>,
    ) -> Result<Self, Problem> {
        let sinks = Arc::new(EventSinks::new(log, Receivers::of(&config)?));
        let setup = Setup::of(config)?;
        let config = &setup.config;
        let (state_dir, listen, webhook_listen) = setup.config.restart_only_settings();
        // Before any socket, since the journal's lock keeps a second daemon out of the directory.
        let context = Context::on_disk(state_dir, config.journal.bounds(), sinks.clone())?;
        let open = |listen: Listen, is_for_webhook| {
            listen
                .0
                .map(|address| HttpListener::open(address, is_for_webhook))
                .transpose()
        };
        let listener = match listen {
            Some(listen) => open(listen, false)?,
            // A port that nobody asked for is no reason to leave clusters unwatched.
            None => HttpListener::open(DEFAULT_ADDRESS, false)
                .map(Some)
                .unwrap_or_else(|problem| {
                    context.announce(
                        Some("listen"),
                        None,
                        EventKind::Alert {
                            kind: FindingKind::Notice,
                            problem,
                        },
                    );
                    None
                }),
        };
        let workers = Arc::new(Workers::new(
            context.clone(),
            config.interval.0,
            find_keys.clone(),
        ));
        let leases = Leases::of_daemon(context.clone(), Identity::of_this_process("the daemon"));
        sinks.follow(&leases);
        Ok(Self {
            webhook_listener: open(webhook_listen.unwrap_or(Listen(None)), true)?,
            server: Server::bind(state_dir, control::SOCKET)?,
            tracker: GitTracker::new(find_keys.clone(), context.clone()),
            find_keys,
            state: Mutex::new(State::new(
                context.clone(),
                workers.clone(),
                (config.mode, config.takeover_after.0),
                (site_lock::SiteLocks::default(), leases.clone()),
            )),
            setup: watch::Sender::new(setup.clone()),
            pushed: Notify::new(),
            fetching_since: Mutex::default(),
            context,
            sinks,
            workers,
            leases,
            listener,
        })
    }

    pub async fn run(&self, stop: impl Future<Output = ()>) -> Result<(), Problem> {
        let serve = async |listener: &Option<HttpListener>| match listener {
            Some(listener) => listener.serve(self).await,
            None => std::future::pending().await,
        };
        let outcome = tokio::select! {
            () = stop => Ok(()),
            problem = self.server.serve(|request| self.answer(request)) => Err(problem),
            never = serve(&self.listener) => match never {},
            never = serve(&self.webhook_listener) => match never {},
            never = self.follow_git() => match never {},
            never = self.housekeeping() => match never {},
        };
        let _ = timeout(TIME_TO_STOP, self.workers.shutdown()).await;
        let _ = timeout(TIME_TO_DELIVER, self.leases.release()).await;
        self.context.journal.flush();
        let _ = timeout(TIME_TO_DELIVER, self.sinks.close()).await;
        outcome
    }

    /// A config that cannot be used whole changes nothing.
    pub fn reload(&self) -> Result<(), Problem> {
        let config = Config::read(&self.setup().config.file);
        let outcome = config.and_then(|config| self.replace_config(config));
        let outcome = outcome.map_err(|it| Problem {
            message: format!("{}; the old config stays applied", it.message),
            ..it
        });
        self.state().reloaded(outcome.clone());
        outcome.map(drop)
    }

    fn replace_config(&self, config: Config) -> Result<(Mode, Duration), Problem> {
        if config.restart_only_settings() != self.setup().config.restart_only_settings() {
            return Err(Problem::new(
                "`stateDir` and `listen` change only with a restart",
            ));
        }
        let receivers = Receivers::of(&config)?;
        let setup = Setup::of(config)?;
        self.sinks.set_receivers(receivers);
        self.workers.set_interval(setup.config.interval.0);
        self.context
            .journal
            .set_bounds(setup.config.journal.bounds());
        self.setup.send_replace(setup.clone());
        Ok((setup.config.mode, setup.config.takeover_after.0))
    }

    pub fn status(&self) -> Status {
        self.state().status()
    }

    /// Where the page is.
    pub fn url(&self) -> Option<String> {
        self.listener.as_ref()?.url()
    }

    /// What has gone on for longer than its own timeouts allow, so that only a restart will help.
    fn liveness_error(&self) -> Option<String> {
        if let Some(scope) = self.workers.stuck() {
            return Some(format!("stuck in reading {scope}"));
        }
        let fetching_since = (*self.fetching_since.lock().expect("no holder panics"))?;
        if fetching_since.elapsed() > self.setup().config.source.timeout * 2 {
            return Some("stuck in reading Git".into());
        }
        None
    }

    fn readiness_error(&self) -> Option<String> {
        if self.state().site().is_none() {
            return Some("no commit is applied".into());
        }
        if !self.workers.has_observed() {
            return Some("live state is yet to be read".into());
        }
        None
    }

    fn page(&self) -> String {
        let events: Vec<_> = self.context.journal.events().take(page::EVENTS).collect();
        page::render(&self.status(), &events, self.context.clock.now())
    }

    fn metrics(&self) -> String {
        let status = self.status();
        let is_git_reachable = self.state().is_git_reachable();
        let readings = metrics::Readings {
            is_git_reachable,
            is_journal_writable: self.context.journal.write_error().is_none(),
            events: self.sinks.counts(),
            undelivered: self.sinks.undelivered(),
        };
        metrics::text(&status, &readings)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    async fn follow_git(&self) -> Infallible {
        let mut setups = self.setup.subscribe();
        let mut next_push = Instant::now();
        let fetching = |since| *self.fetching_since.lock().expect("no holder panics") = since;
        loop {
            let setup = setups.borrow_and_update().clone();
            fetching(Some(Instant::now()));
            let is_applied = self.refresh(false).await;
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
                () = sleep(setup.config.interval.0), if !is_applied => {}
            }
        }
    }

    /// Tells whether the branch's head is applied.
    async fn refresh(&self, wake: bool) -> bool {
        let mut is_applied = false;
        let on_fetched = |git_state: GitState| {
            is_applied = git_state.rejected.is_none() && git_state.unreachable.problem().is_none();
            self.sinks.set_site(
                git_state
                    .applied
                    .as_ref()
                    .map(|applied| applied.desired.site.as_str()),
            );
            self.state().set_git_state(git_state, wake);
        };
        self.tracker.refresh(&self.setup().source, on_fetched).await;
        self.sinks.report_commit_status(|| self.status());
        is_applied
    }

    async fn housekeeping(&self) -> Infallible {
        let mut missing_commit = None;
        loop {
            let (pass, look) = (
                pin!(self.workers.next_pass()),
                pin!(self.leases.next_look()),
            );
            self.workers.propagate_panic();
            self.state().after_pass();
            let missing = self.state().missing_commit();
            if missing.is_some() && missing != missing_commit {
                self.pushed.notify_one();
            }
            missing_commit = missing;
            self.context.maintain_journal();
            self.sinks.catch_up();
            self.sinks.report_commit_status(|| self.status());
            let _ = timeout(self.workers.interval(), select(pass, look)).await;
        }
    }

    async fn answer(&self, request: Request) -> Result<Value, Problem> {
        let journal = &*self.context.journal;
        match request {
            Request::Status => return Ok(json!(self.status())),
            Request::History(selection) => {
                return journal
                    .write_error()
                    .map_or_else(|| Ok(json!(selection.from(journal))), Err);
            }
            Request::Snapshot(request) => {
                let desired = self.state().desired()?;
                let backups = Backups::of(&self.context, desired.cluster(&request.cluster)?);
                let known = journal
                    .record(&Scope::Cluster(request.cluster.clone()))
                    .carried
                    .control_planes;
                return request
                    .answer(&backups, &known, &*self.find_keys)
                    .await
                    .map(|it| json!(it));
            }
            Request::Check => {}
            Request::Sync => {
                self.refresh(true).await;
            }
            Request::Reload => self.reload()?,
            Request::Pause { cluster, reason } => {
                self.state().pause(cluster.as_deref(), reason.as_deref())?;
            }
            Request::Resume { cluster } => self.state().resume(cluster.as_deref())?,
            Request::Order(request) => self.state().order(&request)?,
            Request::Approve { id, now } => {
                let is_rewrite = self.state().approve(&id, now)?;
                if is_rewrite {
                    self.refresh(false).await;
                }
            }
        }
        let _ = timeout(LONGEST_WAIT, self.wait_until_effective()).await;
        Ok(json!(self.status()))
    }

    async fn wait_until_effective(&self) {
        while matches!(
            self.status(),
            Status { checking: true, .. }
                | Status {
                    finishing: true,
                    ..
                }
        ) {
            let _ = timeout(Duration::from_millis(200), self.workers.next_pass()).await;
        }
    }
}
