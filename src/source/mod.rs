//! Where the site comes from: a Git remote, a local repository or a working tree, and the age keys.

mod checkout;
mod commit;
mod config;
mod fetcher;
mod files;
mod history;
mod keys;
mod known_hosts;
mod mirror;
mod secret_file;
mod signature;
mod transport;
mod watch;
mod working_tree;
mod writing;

pub use checkout::Checkout;
pub use commit::{commit_all, ensure_repository, is_in_repository};
pub use config::{AllowedSigners, SourceConfig};
pub use fetcher::{ARGUMENT as FETCH_ARGUMENT, serve_parent};
pub use history::CheckoutHistory;
pub use keys::{find_keys, keys_from, place_for_first_key, store_key};
pub use secret_file::SecretFile;
pub use working_tree::working_tree;
pub use writing::{create_files, replace_file};

use std::path::Path;
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::lease::History;
use kedge_base::problem::Problem;
use kedge_model::Tree;
use mirror::Mirror;
use watch::Watch;

/// The site at one commit.
#[derive(Debug, Clone)]
pub struct Revision {
    pub commit: String,
    /// The first parent.
    pub parent: Option<String>,
    /// The commit's subject, on one line.
    pub summary: String,
    pub tree: Arc<Tree>,
}

/// Why there is no revision of the head.
#[derive(Debug)]
pub struct FetchError {
    pub problem: Problem,
    /// Known if the remote answered, and the fault is the commit's own.
    pub commit: Option<String>,
}

impl From<Problem> for FetchError {
    fn from(problem: Problem) -> Self {
        Self {
            problem,
            commit: None,
        }
    }
}

/// One branch of one repository, and its clone in the state directory.
#[derive(Clone)]
pub struct Source {
    mirror: Arc<Mirror>,
    watch: Arc<Watch>,
    /// Held by the thread that fetches, so that not even a disk that hangs can take a second one.
    one_at_a_time: Arc<Mutex<()>>,
}

impl Source {
    /// Checks the settings. Nothing is fetched yet.
    pub fn new(config: SourceConfig, state_dir: &Path) -> Result<Self, Problem> {
        Self::with_program(config, state_dir, fetcher::THIS_PROGRAM.as_ref())
    }

    /// For a process that is not kedge itself. `program` is the kedge that fetches from a server
    /// for it.
    pub fn with_program(
        config: SourceConfig,
        state_dir: &Path,
        program: &Path,
    ) -> Result<Self, Problem> {
        let location = config.check()?;
        Ok(Self {
            watch: Arc::new(Watch::start(&config, &location)),
            mirror: Arc::new(Mirror::new(config, location, state_dir, program)),
            one_at_a_time: Arc::default(),
        })
    }

    /// The head of the branch, if the allowed signers signed it.
    pub async fn fetch(&self) -> Result<Revision, FetchError> {
        let fetch = async {
            let guard = self.one_at_a_time.clone().lock_owned().await;
            self.watch.restart_poll();
            let watch = self.watch.clone();
            let cancelled = CancellationToken::new();
            let _cancel_on_return = cancelled.clone().drop_guard();
            let fetch = move |mirror: &Mirror| {
                let _guard = guard;
                watch.renew();
                mirror.fetch(&cancelled)
            };
            self.blocking(fetch).await
        };
        let limit = self.mirror.config.timeout;
        tokio::time::timeout(limit, fetch)
            .await
            .unwrap_or_else(|_| {
                let problem = self.mirror.cannot_fetch(format!(
                    "timed out after {}",
                    humantime::format_duration(limit)
                ));
                Err(problem
                    .hint("check the Git server, or raise `source.timeout` for a large repository")
                    .into())
            })
    }

    /// A commit that was fetched before, read without the network.
    pub async fn at(&self, commit: &str) -> Result<Revision, Problem> {
        let commit = commit.to_owned();
        self.blocking(move |mirror| mirror.at(&commit)).await
    }

    /// Whether `older` is `newer` or one of its ancestors. If not, history was rewritten.
    pub async fn descends(&self, newer: &str, older: &str) -> Result<bool, Problem> {
        let newer = newer.to_owned();
        let older = older.to_owned();
        self.blocking(move |mirror| mirror.descends(&newer, &older))
            .await
    }

    pub fn history(&self, commit: &str) -> Arc<dyn History> {
        Arc::new(history::CloneHistory {
            source: self.clone(),
            commit: commit.to_owned(),
        })
    }

    /// Returns when a fetch is worthwhile. Cancelling it neither loses a change nor delays the next
    /// poll.
    pub async fn changed(&self) {
        self.watch.changed().await;
    }

    async fn blocking<T: Send + 'static, E: From<Problem> + Send + 'static>(
        &self,
        work: impl FnOnce(&Mirror) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let mirror = self.mirror.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&mirror)).await;
        outcome.unwrap_or_else(|error| {
            Err(Problem::new(format!("reading Git stopped: {error}")).into())
        })
    }
}

fn cannot(verb: &str, path: &Path, error: impl std::fmt::Display) -> Problem {
    Problem::new(format!("cannot be {verb}: {error}")).in_file(path.display())
}

fn read(path: &Path) -> Result<Vec<u8>, Problem> {
    std::fs::read(path).map_err(|error| cannot("read", path, error))
}

/// For files that may hold a key or a token.
pub fn read_text(path: &Path) -> Result<zeroize::Zeroizing<String>, Problem> {
    let bytes = zeroize::Zeroizing::new(read(path)?);
    Ok(kedge_base::yaml::text(&bytes)
        .map_err(|problem| problem.in_file(path.display()))?
        .to_owned()
        .into())
}

/// A file that holds one token, password or URL.
pub fn read_secret(path: &Path) -> Result<secrecy::SecretString, Problem> {
    let text = read_text(path)?;
    if text.trim().lines().count() != 1 {
        return Err(Problem::new("must hold the secret alone, on one line").in_file(path.display()));
    }
    Ok(text.trim().into())
}

/// Text from a repository or a server, made fit for one line of a log.
fn one_line(text: &str) -> String {
    text.trim()
        .chars()
        .take(300)
        .map(|character| {
            if character.is_control() {
                ' '
            } else {
                character
            }
        })
        .collect()
}
