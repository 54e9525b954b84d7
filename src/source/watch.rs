//! When to fetch: after `poll`, or as soon as a local repository's branch moves.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use notify::{Event, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::config::{Location, SourceConfig};

pub struct Watch {
    poll: Duration,
    next_poll: Mutex<Instant>,
    local: Option<PathBuf>,
    branch_ref: String,
    moved: Arc<Notify>,
    watcher: Mutex<Option<RecommendedWatcher>>,
}

impl Watch {
    pub fn start(config: &SourceConfig, location: &Location) -> Self {
        let watch = Self {
            poll: config.poll,
            next_poll: Mutex::new(Instant::now() + config.poll),
            local: if let Location::Local(path) = location {
                Some(path.clone())
            } else {
                None
            },
            branch_ref: config.branch_ref(),
            moved: Arc::default(),
            watcher: Mutex::default(),
        };
        watch.renew();
        watch
    }

    pub async fn changed(&self) {
        let next_poll = *self
            .next_poll
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        tokio::select! {
            () = self.moved.notified() => {}
            () = tokio::time::sleep_until(next_poll) => self.restart_poll(),
        }
    }

    pub fn restart_poll(&self) {
        *self
            .next_poll
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Instant::now() + self.poll;
    }

    /// Called before each fetch, since the repository may have appeared or been replaced. Polling
    /// covers any gap.
    pub fn renew(&self) {
        let Some(repository) = self
            .local
            .as_ref()
            .and_then(|path| git2::Repository::open(path).ok())
        else {
            return;
        };
        match self.watch(repository.commondir()) {
            Ok(watcher) => {
                *self.watcher.lock().unwrap_or_else(PoisonError::into_inner) = Some(watcher)
            }
            Err(error) => {
                tracing::debug!(%error, "cannot watch the repository, so it is only polled")
            }
        }
    }

    fn watch(&self, git_dir: &Path) -> notify::Result<RecommendedWatcher> {
        let moved = self.moved.clone();
        let branch = self.branch_ref.clone();
        let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            let Ok(event) = event else { return };
            let names_branch = event
                .paths
                .iter()
                .any(|path| path.ends_with(&branch) || path.ends_with("packed-refs"));
            // Fetching reads these files, which must not start another fetch.
            if (names_branch && !event.kind.is_access()) || event.need_rescan() {
                moved.notify_one();
            }
        })?;
        watcher.watch(git_dir, RecursiveMode::NonRecursive)?;
        watcher.watch(&git_dir.join("refs"), RecursiveMode::Recursive)?;
        Ok(watcher)
    }
}
