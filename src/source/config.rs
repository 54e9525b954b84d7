//! The `source` section of the daemon's config.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Deserializer};
use url::Url;

use kedge_base::problem::Problem;

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, Clone, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SourceConfig {
    /// `https://HOST/PATH`, `ssh://USER@HOST[:PORT]/PATH`, `USER@HOST:PATH`, or a local path or `file://` URL.
    pub url: String,
    /// Default: `main`.
    #[serde(default = "default_branch")]
    pub branch: String,
    /// The folder that holds the site. Default: the root.
    pub path: Option<String>,
    /// The time between fetches. A commit to a local repository is also noticed at once. Default: `1m`.
    #[serde(default = "default_poll", deserialize_with = "duration")]
    #[schemars(with = "Option<String>")]
    pub poll: Duration,
    /// The longest that one fetch may take. Default: `2m`.
    #[serde(default = "default_timeout", deserialize_with = "duration")]
    #[schemars(with = "Option<String>")]
    pub timeout: Duration,
    /// For HTTPS: a file with the token or password.
    pub token_file: Option<PathBuf>,
    /// For HTTPS, and for SSH if the URL names none. Default: `git`.
    pub username: Option<String>,
    /// For SSH: a private key without a passphrase.
    pub ssh_key_file: Option<PathBuf>,
    /// For SSH: the server's host keys. Default: `~/.ssh/known_hosts`.
    pub known_hosts_file: Option<PathBuf>,
    /// For HTTPS: PEM certificates to trust instead of the system's roots.
    pub ca_file: Option<PathBuf>,
    /// Who may sign the head. Default: it need not be signed.
    #[serde(default, deserialize_with = "present")]
    pub allowed_signers: Option<AllowedSigners>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AllowedSigners {
    /// A file in ssh-keygen's "allowed signers" format.
    pub ssh: Option<PathBuf>,
    /// A file of public keys from `gpg --export`, armoured or not.
    pub openpgp: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub enum Location {
    Local(PathBuf),
    Web,
    Ssh { port: u16 },
}

fn default_branch() -> String {
    "main".into()
}

fn default_poll() -> Duration {
    Duration::from_secs(60)
}

fn default_timeout() -> Duration {
    Duration::from_secs(120)
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let duration = humantime::parse_duration(&String::deserialize(input)?).ok();
    let duration = duration.filter(|duration| !duration.is_zero() && *duration <= MAX_DURATION);
    duration.ok_or_else(|| {
        serde::de::Error::custom("needs a time above zero and up to 365d, such as 30s or 5m")
    })
}

/// `allowedSigners:` with nothing under it must not turn the check off.
fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<AllowedSigners>, D::Error> {
    Ok(Some(Option::deserialize(input)?.unwrap_or_default()))
}

impl SourceConfig {
    /// Every other setting at its default.
    pub fn for_url(url: impl Into<String>) -> Self {
        serde_json::from_value(serde_json::json!({ "url": url.into() }))
            .expect("only the URL is required")
    }

    /// Makes paths, and the URL of a local repository, relative to `base`.
    pub fn resolve_paths(&mut self, base: &Path) {
        let signers = self
            .allowed_signers
            .iter_mut()
            .flat_map(|signers| [&mut signers.ssh, &mut signers.openpgp]);
        let files = [
            &mut self.token_file,
            &mut self.ssh_key_file,
            &mut self.known_hosts_file,
            &mut self.ca_file,
        ];
        for path in files.into_iter().chain(signers).flatten() {
            *path = base.join(&*path);
        }
        if is_path(&self.url) && !self.url.is_empty() {
            self.url = base.join(&self.url).to_string_lossy().into_owned();
        }
    }

    pub(super) fn check(&self) -> Result<Location, Problem> {
        let location = self.location()?;
        if !git2::Reference::is_valid_name(&self.branch_ref()) {
            return Err(Problem::new(format!(
                "`source.branch` is not a branch name: {:?}",
                self.branch
            )));
        }
        if Path::new(self.path.as_deref().unwrap_or_default())
            .components()
            .any(|part| part == Component::ParentDir)
        {
            return Err(Problem::new("`source.path` cannot leave the repository"));
        }
        if self.allowed_signers == Some(AllowedSigners::default()) {
            return Err(Problem::new("`source.allowedSigners` names no file")
                .hint("give `ssh`, `openpgp` or both"));
        }
        let web = matches!(location, Location::Web);
        let ssh = matches!(location, Location::Ssh { .. });
        let unused = [
            ("tokenFile", self.token_file.is_some() && !web, "an HTTPS"),
            ("caFile", self.ca_file.is_some() && !web, "an HTTPS"),
            ("sshKeyFile", self.ssh_key_file.is_some() && !ssh, "an SSH"),
            (
                "knownHostsFile",
                self.known_hosts_file.is_some() && !ssh,
                "an SSH",
            ),
        ];
        match unused.into_iter().find(|(_, unused, _)| *unused) {
            Some((key, _, kind)) => Err(Problem::new(format!(
                "`source.{key}` applies only to {kind} URL"
            ))),
            None => Ok(location),
        }
    }

    /// Where the forge's web pages are, and the repository's path there. None for a local repository.
    pub fn on_forge(&self) -> Option<(String, String)> {
        let (origin, path) = match (
            self.location().ok()?,
            Url::parse(&self.url).ok().filter(Url::has_host),
        ) {
            (Location::Local(_), _) => return None,
            (Location::Web, Some(url)) => {
                (url.origin().ascii_serialization(), url.path().to_owned())
            }
            (_, Some(url)) => (
                format!("https://{}", url.host_str()?),
                url.path().to_owned(),
            ),
            (_, None) => {
                let (host, path) = self.url.split_once(':')?;
                (
                    format!("https://{}", host.rsplit('@').next()?),
                    path.to_owned(),
                )
            }
        };
        Some((
            origin,
            path.trim_matches('/').trim_end_matches(".git").to_owned(),
        ))
    }

    pub(super) fn branch_ref(&self) -> String {
        format!("refs/heads/{}", self.branch)
    }

    /// `path` without the `.` and slashes that people put around it. Empty for the root.
    pub(super) fn folder(&self) -> String {
        let parts = self.path.as_deref().unwrap_or_default().split('/');
        parts
            .filter(|part| !matches!(*part, "" | "."))
            .collect::<Vec<_>>()
            .join("/")
    }

    /// No error quotes the URL, which may hold a token.
    fn location(&self) -> Result<Location, Problem> {
        let invalid = || {
            Problem::new("`source.url` is not a Git address that kedge fetches from")
                .hint("use https://HOST/PATH, ssh://USER@HOST/PATH, USER@HOST:PATH or a local path")
        };
        if self.url.is_empty() || self.url.contains(char::is_control) {
            return Err(invalid());
        }
        if !self.url.contains("://") {
            return Ok(if is_path(&self.url) {
                Location::Local(self.url.clone().into())
            } else {
                Location::Ssh { port: 22 }
            });
        }
        let url = Url::parse(&self.url).map_err(|_| invalid())?;
        if url.password().is_some() || (url.scheme() != "ssh" && !url.username().is_empty()) {
            return Err(
                Problem::new("`source.url` holds credentials, which would reach the logs")
                    .hint("take them out, and set `source.username` and `source.tokenFile`"),
            );
        }
        match url.scheme() {
            "file" => url
                .to_file_path()
                .map(Location::Local)
                .map_err(|()| invalid()),
            "ssh" => Ok(Location::Ssh {
                port: url.port().unwrap_or(22),
            }),
            "https" => Ok(Location::Web),
            "http" | "git" if is_loopback(url.host_str().unwrap_or_default()) => Ok(Location::Web),
            "http" | "git" => Err(Problem::new(
                "`source.url` has no encryption, so anyone on the path could change the site",
            )
            .hint("use HTTPS or SSH")),
            _ => Err(invalid()),
        }
    }
}

/// As in Git, a colon before the first slash makes it a remote.
fn is_path(url: &str) -> bool {
    !url.split('/').next().unwrap_or_default().contains(':')
}

fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}
