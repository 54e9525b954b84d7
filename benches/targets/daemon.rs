//! `kedge run` as a process of its own, seen from outside.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Output, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use kedge::report::Status;
use serde_json::Value;

use crate::process::{Running, field, until};
use crate::site::Site;

pub struct Daemon<'a> {
    site: &'a Site,
    config: String,
    process: Running,
    /// Each line, and when it was written.
    pub log: Receiver<(Instant, Value)>,
}

/// By thread, since only that is kept to the nanosecond.
pub struct Cpu(BTreeMap<OsString, Duration>);

impl<'a> Daemon<'a> {
    pub fn start(site: &'a Site, interval: Duration) -> Self {
        Self::with_config(
            site,
            &format!(
                "source: {{url: site}}\nlisten: 'off'\ninterval: {}ms\n",
                interval.as_millis()
            ),
        )
    }

    /// Returns once it is in sync.
    pub fn with_config(site: &'a Site, config: &str) -> Self {
        Self::named(site, "state", config)
    }

    /// For one of several, each with a state directory of its name.
    pub fn named(site: &'a Site, name: &str, config: &str) -> Self {
        let file = format!("{name}.yaml");
        site.write(&file, &format!("stateDir: {name}\n{config}"));
        let mut command = site.kedge(&["run", "--json", "--config"]);
        let mut child = command
            .arg(site.path(&file))
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let (sender, log) = channel();
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let _ = sender.send((
                    Instant::now(),
                    serde_json::from_str(&line).unwrap_or(line.into()),
                ));
            }
        });
        let mut daemon = Self {
            site,
            config: file,
            process: Running(child),
            log,
        };
        until("the daemon is in sync", || {
            let ended = daemon.process.0.try_wait().unwrap();
            assert!(
                ended.is_none(),
                "the daemon has ended: {:?}",
                Vec::from_iter(&daemon.log)
            );
            daemon.is_in_sync()
        });
        daemon
    }

    pub fn status(&self) -> Option<Status> {
        serde_json::from_slice(&self.ask(&["status", "--json"]).stdout).ok()
    }

    pub fn ask(&self, arguments: &[&str]) -> Output {
        let mut command = self.site.kedge(arguments);
        command.arg("--config").arg(self.site.path(&self.config));
        command.output().unwrap()
    }

    /// With no chance to give up the lease.
    pub fn kill(mut self) {
        self.process.0.kill().unwrap();
    }

    pub fn is_in_sync(&self) -> bool {
        self.status().is_some_and(|status| status.report.in_sync)
    }

    fn proc(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.process.0.id())
    }

    /// `VmRSS` is the memory that is resident, and `VmHWM` the most that ever was.
    pub fn mib(&self, name: &str) -> f64 {
        field(&self.proc("status"), name)
            .unwrap()
            .trim_end_matches(" kB")
            .parse::<f64>()
            .unwrap()
            / 1024.0
    }

    pub fn open_files(&self) -> usize {
        std::fs::read_dir(self.proc("fd")).unwrap().count()
    }

    pub fn cpu(&self) -> Cpu {
        let of = |thread: std::fs::DirEntry| {
            let stat = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            Some((
                thread.file_name(),
                Duration::from_nanos(stat.split(' ').next()?.parse().ok()?),
            ))
        };
        Cpu(std::fs::read_dir(self.proc("task"))
            .unwrap()
            .flatten()
            .filter_map(of)
            .collect())
    }
}

impl Cpu {
    pub fn since(&self, earlier: &Self) -> Duration {
        self.0
            .iter()
            .map(|(thread, time)| *time - earlier.0.get(thread).copied().unwrap_or_default())
            .sum()
    }
}
