//! A machine that runs kedge, with its own state, clock, view of Git and way to the simulator.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use kedge::lease::command::Survey;
use kedge::lease::{DEFAULT_DURATION, Identity, Leases, Wish};
use kedge::reconcile::{self, Context, Input};
use kedge::report::{Report, Status, text};
use kedge_base::problem::Problem;
use kedge_io::clients::{Body, Connector, Fault, Protocol, Tls, Transport};
use kedge_io::journal::{Journal, MemoryJournal};
use kedge_io::snapshots::SnapshotFolder;
use kedge_model::{Desired, Mode, RunOptions};
use kedge_sim::Simulator;
use kedge_sops::Keys;
use kedge_sys::clock::Clock;
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::scenario::Lab;
use crate::scenario::daemon::{Commit, Process};
use crate::scenario::lab::MINUTE;
use crate::scenario::wires::Wires;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Link {
    Up,
    /// It still reaches the nodes, and so could do harm.
    WithoutProxmox,
    Down,
    /// Nothing leaves or arrives, and what was on its way goes on afterwards.
    Frozen,
}

/// A commit, and its place in history.
#[derive(Clone)]
pub struct Pushed {
    pub number: usize,
    pub commit: Commit,
    pub desired: Arc<Desired>,
}

pub struct Bastion {
    pub name: &'static str,
    pub journal: Arc<MemoryJournal>,
    pub link: watch::Sender<Link>,
    pub skew: &'static AtomicI64,
    pub mode: Mode,
    pub boots: u32,
    pub daemon: Option<Process>,
    sim: Simulator,
    keys: Arc<Keys>,
    clock: Clock,
    state_dir: TempDir,
    fetched: Option<Pushed>,
    number: Arc<AtomicUsize>,
}

impl Bastion {
    pub fn new(name: &'static str, lab: &Lab) -> Self {
        let skew: &'static AtomicI64 = Box::leak(Box::default());
        Self {
            name,
            journal: Arc::default(),
            link: watch::Sender::new(Link::Up),
            skew,
            mode: Mode::Enforce,
            boots: 0,
            daemon: None,
            sim: lab.sim.clone(),
            keys: lab.keys.clone(),
            clock: Clock::Skewed {
                time: lab.clock.now(),
                at: Instant::now(),
                seconds: skew,
            },
            state_dir: tempfile::tempdir().unwrap(),
            fetched: None,
            number: Arc::default(),
        }
    }

    /// The referee hears of each of its writes.
    fn context(&self) -> Arc<Context> {
        let (sim, name, number) = (self.sim.clone(), self.name, self.number.clone());
        let tap = move |write: String| {
            if let Some(request) = write.strip_prefix("before ") {
                sim.with_guests(|guests, now| {
                    (guests.referee_mut()).judge_writer(name, number.load(Relaxed), now, request)
                });
            }
        };
        let wires = Wires {
            simulator: self.sim.clone(),
            tap: Some(Arc::new(tap)),
        };
        Context::new(
            Arc::new(Linked(wires, self.link.subscribe())),
            self.clock,
            self.journal.clone(),
            SnapshotFolder::new(self.state_dir.path()),
            Arc::new(()),
        )
    }

    fn identity(&self) -> Identity {
        Identity::new(
            self.name.into(),
            Some(format!("{} {}", self.name, self.boots)),
        )
    }

    pub fn fetch(&mut self, pushed: &Pushed) {
        self.number.store(pushed.number, Relaxed);
        self.fetched = Some(pushed.clone());
        if let Some(daemon) = &self.daemon {
            daemon.fetch(pushed.desired.clone(), pushed.commit.clone(), None);
        }
    }

    /// After killing any daemon that runs.
    pub fn start(&mut self) {
        self.daemon = None;
        let (sim, name) = (self.sim.clone(), self.name);
        let watch = move |status: &Status| {
            if status.paused && !status.finishing {
                note_stopped(&sim, name);
            }
        };
        let settings = (MINUTE, self.mode);
        self.daemon = Some(Process::start(
            self.context(),
            self.identity(),
            settings,
            self.keys.clone(),
            watch,
        ));
        self.fetch(&self.fetched.clone().expect("it has a commit"));
    }

    pub async fn stop(&mut self) {
        if let Some(daemon) = self.daemon.take() {
            daemon.stop().await;
            note_stopped(&self.sim, self.name);
        }
    }

    /// The lease alone, with no daemon around it.
    pub fn lease(&self) -> Arc<Leases> {
        let pushed = self.fetched.clone().expect("it has a commit");
        let leases = Leases::of_daemon(self.context(), self.identity());
        leases.set_wish(Wish {
            proxmoxes: pushed.desired.proxmox.keys().cloned().collect(),
            desired: pushed.desired,
            history: Arc::new(pushed.commit),
            leads: true,
            writes: true,
            overruled: None,
            halted: Default::default(),
            duration: DEFAULT_DURATION,
        });
        leases
    }

    pub fn process(&self) -> &Process {
        self.daemon.as_ref().expect("the daemon runs")
    }

    pub fn status(&self) -> Status {
        self.process().status()
    }

    pub fn leads(&self) -> bool {
        let status = self.daemon.as_ref().map(Process::status);
        status.is_some_and(|status| status.leader.is_some() && !status.standby)
    }

    /// `kedge apply`, from a checkout of what it has fetched.
    pub async fn apply(&self, options: RunOptions) -> Result<Report, Problem> {
        let Pushed {
            commit, desired, ..
        } = self.fetched.clone().expect("it has a commit");
        let input = Input {
            desired,
            ..Input::new(Desired::default(), options)
        };
        let (context, scopes) = (self.context(), input.scopes());
        let survey = Survey::take(&context, self.identity(), &input, Arc::new(commit)).await;
        survey.check_nobody_writes()?;
        let planned = reconcile::plan(&context, &input, scopes.clone()).await;
        let work = (input, scopes);
        let remaining = survey.apply(&context, self.identity(), work, &planned, |_| ());
        let remaining = remaining.await;
        note_stopped(&self.sim, self.name);
        Ok(Report::of_all(&remaining?))
    }

    /// Each with its time by the true clock, unless this one has been set since.
    pub fn log(&self) -> Vec<(kedge_base::Time, String)> {
        let skew = chrono::TimeDelta::seconds(self.skew.load(Relaxed));
        let line = |event| format!("{}: {}", self.name, text::event(&event));
        let events = self.journal.events();
        let mut log: Vec<_> = events
            .map(|event| (event.time - skew, line(event)))
            .collect();
        log.reverse();
        log
    }

    pub fn has_logged(&self, words: &str) -> bool {
        self.log().iter().any(|(_, line)| line.contains(words))
    }
}

fn note_stopped(sim: &Simulator, name: &str) {
    sim.with_guests(|guests, _| guests.referee_mut().note_writer_stopped(name));
}

struct Linked<T>(T, watch::Receiver<Link>);

impl Connector for Linked<Wires> {
    fn open(&self, protocol: Protocol, tls: &Tls) -> Result<Arc<dyn Transport>, Fault> {
        Ok(Arc::new(Linked(
            self.0.open(protocol, tls)?,
            self.1.clone(),
        )))
    }

    fn open_tunnel(
        &self,
        _: &[url::Url],
        _: &[url::Url],
        tls: &Tls,
    ) -> Result<Arc<dyn Transport>, Fault> {
        self.open(Protocol::Http, tls)
    }
}

#[async_trait]
impl Transport for Linked<Arc<dyn Transport>> {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        let thawed = async || {
            let mut link = self.1.clone();
            let state = link.wait_for(|link| *link != Link::Frozen).await;
            state.map_or(Link::Down, |state| *state)
        };
        let link = thawed().await;
        let is_for_proxmox = request.uri().path().starts_with("/api2/");
        if link == Link::Down || link == Link::WithoutProxmox && is_for_proxmox {
            tokio::time::sleep(Duration::from_secs(4)).await;
            return Err(Fault::Unreachable("no route to host".into()));
        }
        let reply = self.0.send(request).await;
        thawed().await;
        reply
    }

    fn connections(&self) -> Option<u64> {
        self.0.connections()
    }
}
