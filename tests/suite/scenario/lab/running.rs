//! Running the daemon in a lab, steering it and waiting for it.

use std::sync::Arc;
use std::time::Duration;

use kedge::report::{Report, text};
use kedge_model::{FindingKind, RunOptions};
use tokio::time::{Instant, sleep};

use super::{Daemon, HOUR, Lab};

impl Lab {
    /// Starts the daemon, after killing any that runs.
    pub fn start(&mut self) {
        self.kill();
        self.daemon = Some(Daemon::start(
            self.context(&self.journal),
            (self.interval, self.mode),
            self.keys.clone(),
            self.witness(),
        ));
        self.push();
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    /// Kills the daemon too, since no process keeps running without its disk.
    pub fn lose_state(&mut self) {
        self.kill();
        self.judge_history();
        self.remarks.extend(
            self.events()
                .iter()
                .map(|event| (event.time, text::event(event))),
        );
        self.journal = Default::default();
        self.state_dir = Arc::new(tempfile::tempdir().unwrap());
        self.witness().lose_state();
    }

    pub fn push(&mut self) {
        if self.daemon.is_some() {
            let input = self.input(RunOptions::default());
            self.daemon().push(
                input,
                <dyn kedge_io::journal::Journal>::operator_state(&*self.journal).last_good_commit,
            );
        }
    }

    /// Pushes the files as they are, on top of a commit that the daemon has not seen.
    pub fn push_after_another_commit(&mut self) {
        let input = self.input(RunOptions::default());
        self.daemon().push(input, Some("unseen".into()));
    }

    pub fn daemon(&self) -> &Daemon {
        self.daemon.as_ref().expect("the daemon runs")
    }

    #[track_caller]
    pub fn approve(&mut self, id: &str) {
        assert!(
            self.try_to_approve(id),
            "nothing waits with the id {id}\n{}",
            self.transcript()
        );
    }

    pub fn try_to_approve(&mut self, id: &str) -> bool {
        self.daemon().approve(id)
    }

    pub fn pause(&mut self) {
        self.daemon().pause();
    }

    pub fn resume(&mut self) {
        self.daemon().resume();
    }

    pub fn is_paused(&self) -> bool {
        self.daemon().status().paused
    }

    /// What the daemon reports. Empty until it has looked since the last commit or command.
    pub fn status(&self) -> Report {
        let status = self.daemon().status();
        if status.checking {
            Report::default()
        } else {
            status.report
        }
    }

    pub fn full_status(&self) -> kedge::report::Status {
        self.daemon().status()
    }

    pub async fn wait(&self, time: Duration) -> Report {
        sleep(time).await;
        self.status()
    }

    pub async fn within(&self, limit: Duration, holds: impl Fn(&Self) -> bool) -> bool {
        let start = Instant::now();
        while !holds(self) && start.elapsed() < limit {
            sleep(Duration::from_secs(2)).await;
        }
        holds(self)
    }

    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        assert!(
            self.within(HOUR * 4, holds).await,
            "it never came to hold\n{:#?}\n{}",
            self.status(),
            self.transcript()
        );
    }

    /// Until the daemon, looking afresh, is in sync.
    pub async fn settle(&mut self) {
        self.push();
        self.until(|lab| lab.status().in_sync).await;
    }

    /// A built lab whose daemon runs, and is in sync.
    pub async fn watched(mut self) -> Self {
        self.start();
        self.settle().await;
        self
    }

    pub async fn until_halted(&self) -> Report {
        self.until(|lab| {
            lab.status()
                .findings
                .iter()
                .any(|finding| finding.kind == FindingKind::Halted)
        })
        .await;
        self.status()
    }
}
