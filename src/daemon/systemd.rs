//! What systemd is told. Without its socket, all of this does nothing.

use std::convert::Infallible;
use std::time::Duration;

use sd_notify::{NotifyState, notify};

use super::Daemon;

const NOTIFY_INTERVAL: Duration = Duration::from_secs(2);

/// Says that kedge is ready, then keeps the status line current, and feeds the watchdog while
/// nothing is stuck.
pub async fn notify_loop(daemon: &Daemon) -> Infallible {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return std::future::pending().await;
    }
    let _ = notify(&[NotifyState::Ready]);
    let watchdog = sd_notify::watchdog_enabled();
    let mut last_line = String::new();
    loop {
        let liveness_error = daemon.liveness_error();
        let status = daemon.status();
        if watchdog.is_some() && liveness_error.is_none() {
            let _ = notify(&[NotifyState::Watchdog]);
        }
        let at = status
            .commit
            .as_ref()
            .map_or("no commit".into(), |commit| format!("{commit:.8}"));
        let line = format!(
            "{at}: {}",
            liveness_error.unwrap_or_else(|| status.verdict())
        );
        if line != last_line {
            let _ = notify(&[NotifyState::Status(&line)]);
            last_line = line;
        }
        tokio::time::sleep(
            watchdog.map_or(NOTIFY_INTERVAL, |limit| (limit / 3).min(NOTIFY_INTERVAL)),
        )
        .await;
    }
}

pub fn reloading(reload: impl FnOnce()) {
    let _ =
        NotifyState::monotonic_usec_now().and_then(|now| notify(&[NotifyState::Reloading, now]));
    reload();
    let _ = notify(&[NotifyState::Ready]);
}

pub fn stopping() {
    let _ = notify(&[NotifyState::Stopping]);
}
