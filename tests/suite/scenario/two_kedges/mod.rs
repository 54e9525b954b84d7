//! Several kedges on several machines: one writes, and never from an older commit.

mod bastion;
mod commits;
mod lease;
mod pauses;
mod random;

use std::time::Duration;

use bastion::{Bastion, Pushed};
use kedge_base::Time;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::Lab;
use super::daemon::Commit;
use super::lab::{HOUR, MINUTE};

const LEASE: &str = "/cluster/mapping/usb/kedge-lease-home";

/// A lab, with two bastions in place of its own daemon.
struct Pair {
    bastions: [Bastion; 2],
    history: Vec<Pushed>,
    remarks: Vec<(Time, String)>,
    lab: Lab,
}

impl Pair {
    /// Both have the lab's files as their first commit. Neither runs.
    fn of(lab: Lab) -> Self {
        let mut pair = Self {
            bastions: ["north", "south"].map(|name| Bastion::new(name, &lab)),
            history: Vec::new(),
            remarks: Vec::new(),
            lab,
        };
        pair.push();
        pair
    }

    /// The first leads, and the second stands by.
    async fn running(lab: Lab) -> Self {
        let mut pair = Self::of(lab);
        for bastion in &mut pair.bastions {
            bastion.start();
            sleep(Duration::from_secs(10)).await;
        }
        pair
    }

    /// Commits the lab's files. Nobody fetches them.
    fn commit(&mut self) -> Pushed {
        let number = self.history.len();
        let ancestors = self.history.iter().map(|it| it.commit.id.clone());
        let commit = Commit {
            id: format!("commit{number}"),
            ancestors: Some(ancestors.collect()),
        };
        let desired = self.lab.input(Default::default()).desired;
        self.history.push(Pushed {
            number,
            commit,
            desired,
        });
        self.history[number].clone()
    }

    fn push(&mut self) {
        let pushed = self.commit();
        for bastion in &mut self.bastions {
            bastion.fetch(&pushed);
        }
    }

    fn laptop(&self, commit: usize) -> Bastion {
        let mut laptop = Bastion::new("laptop", &self.lab);
        laptop.fetch(&self.history[commit]);
        laptop
    }

    /// Null while there is none.
    fn record(&self) -> Value {
        let mapping = self.lab.sim.as_root("GET", LEASE, &[]).unwrap_or_default();
        serde_json::from_str(mapping["description"].as_str().unwrap_or("null")).unwrap()
    }

    fn transcript(&self) -> String {
        let mut lines = self.remarks.clone();
        lines.extend(self.bastions.iter().flat_map(Bastion::log));
        lines.sort_by_key(|(time, _)| *time);
        let line =
            |(time, line): &(Time, String)| format!("{} {line}\n", time.format("%a %H:%M:%S"));
        lines.iter().map(line).collect()
    }

    /// Gives how long it took.
    async fn until(&self, holds: impl Fn(&Self) -> bool) -> Duration {
        let start = Instant::now();
        while !holds(self) {
            assert!(
                start.elapsed() < HOUR,
                "it never came to hold\n{}",
                self.transcript()
            );
            sleep(Duration::from_secs(1)).await;
        }
        start.elapsed()
    }

    async fn until_in_sync(&self, bastion: usize) {
        self.until(|pair| pair.bastions[bastion].status().report.in_sync)
            .await;
    }

    /// Pushes a Talos upgrade, and waits for its first reboot.
    async fn begin_rollout(&mut self) {
        self.lab.write("talos/version", "v1.14.4");
        self.push();
        self.until(|pair| pair.lab.reboots().contains(&1)).await;
    }

    async fn assert_writes_nothing(&self) {
        let writes = self.lab.writes();
        sleep(MINUTE * 10).await;
        assert_eq!(self.lab.writes(), writes, "{}", self.transcript());
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let transcript = self.transcript();
            assert!(!transcript.contains("the guard refused"), "{transcript}");
            assert_eq!(self.lab.sim.stats().violations, [], "{transcript}");
        }
    }
}
