//! Hosts that are in the cluster, but do not answer what is forwarded to them. Each such call takes
//! half a minute to fail, so one failure stands for those that would follow it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;

use super::Error;

/// By the endpoint that was asked, and the host.
type Failures = BTreeMap<(usize, String), (Instant, Error)>;

#[derive(Default)]
pub struct SilentHosts(Mutex<Failures>);

impl SilentHosts {
    /// A failure stands for twice as long as it took, so one that came at once delays no recovery.
    pub fn note(&self, endpoint: usize, path: &str, error: &Error, took: Duration) {
        if let (Some(host), Some(595 | 596)) = (host_of(path), error.status()) {
            let until = Instant::now() + took * 2;
            self.failures()
                .insert((endpoint, host.to_owned()), (until, error.clone()));
        }
    }

    pub fn error_of(&self, endpoint: usize, path: &str) -> Option<Error> {
        let failures = self.failures();
        let (until, error) = failures.get(&(endpoint, host_of(path)?.to_owned()))?;
        (Instant::now() < *until).then(|| error.clone())
    }

    fn failures(&self) -> MutexGuard<'_, Failures> {
        self.0.lock().expect("no holder panics")
    }
}

fn host_of(path: &str) -> Option<&str> {
    path.strip_prefix("nodes/")?.split('/').next()
}
