//! Running programs, and what Linux knows of their cost.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// The unit of the times in `/proc/PID/stat`, on every architecture that kedge runs on.
const TICK: Duration = Duration::from_millis(10);

/// Stopped when dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

/// The standard output of a run that must succeed.
pub fn output(command: &mut Command) -> String {
    let ran = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
    let [stdout, stderr] =
        [ran.stdout, ran.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(
        ran.status.success(),
        "{:?}: {}\n{stdout}\n{stderr}",
        command.get_program(),
        ran.status
    );
    stdout
}

pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// The median of some runs, after one that fills the caches.
pub fn typical<T>(runs: usize, mut work: impl FnMut() -> T) -> Duration {
    work();
    crate::table::median((0..runs).map(|_| timed(&mut work)))
}

/// Of all the children that have ended.
pub fn children_cpu() -> Duration {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit(") ").next().unwrap().split(' ');
    fields
        .skip(13)
        .take(2)
        .map(|ticks| TICK * ticks.parse().unwrap())
        .sum()
}

/// From a file of `name: value` lines.
pub fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let (_, value) = text
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < crate::site::TIMEOUT,
            "gave up waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}
