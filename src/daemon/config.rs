//! The daemon's config: what a push must not be able to change.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::source::SourceConfig;
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_io::clients::hooks::Forge;
use kedge_io::journal::Bounds;
use kedge_model::Mode;
use kedge_spec::{HumanDuration, Scalar, Size};

pub const DEFAULT_PATH: &str = "/etc/kedge/config.yaml";
pub const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9753);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Config {
    /// The repository to follow.
    pub source: SourceConfig,
    /// Where the clone, the journal and the snapshots go. Default: `/var/lib/kedge`.
    #[serde(default = "default_state_dir")]
    pub state_dir: PathBuf,
    /// The time between checks for drift. Default: `1m`.
    #[serde(default = "default_interval")]
    pub interval: HumanDuration,
    /// `observe` overrides every cluster's `policy.mode`.
    #[serde(default)]
    pub mode: Mode,
    /// How long this daemon's lease must go without a renewal before a standby takes over. Default: `90s`.
    #[serde(default = "default_takeover_after")]
    pub takeover_after: HumanDuration,
    /// Where the page, the metrics and the webhook are served, or `off`. Default: `127.0.0.1:9753`.
    #[schemars(with = "Option<Scalar>")]
    pub listen: Option<Listen>,
    /// Host names under which the page and the metrics are served, besides `localhost` and IP addresses. Default: no
    /// others if `listen` is on loopback, and else any.
    #[serde(default)]
    #[schemars(with = "Option<Vec<String>>")]
    pub allowed_hosts: Vec<HostName>,
    /// Lets a forge announce pushes.
    pub webhook: Option<Webhook>,
    /// Where alerts go, besides the log.
    #[serde(default)]
    pub alerts: Vec<AlertTarget>,
    /// Reports each commit's result to the forge.
    pub commit_status: Option<CommitStatus>,
    /// How much history is kept.
    #[serde(default)]
    pub journal: JournalBounds,
    /// Where it was read from.
    #[serde(skip)]
    pub file: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub Option<SocketAddr>);

/// In lower case, without a port or a final dot.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostName(String);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Webhook {
    /// A file with the secret that the forge was given.
    pub secret_file: PathBuf,
    /// A second address, which serves the webhook alone.
    #[schemars(with = "Option<Scalar>")]
    pub listen: Option<Listen>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AlertTarget {
    /// What the receiver expects.
    #[serde(rename = "type")]
    pub kind: AlertKind,
    /// Where to post.
    pub url: Option<String>,
    /// A file with the URL, for one that is a secret.
    pub url_file: Option<PathBuf>,
    /// A file with a bearer token.
    pub token_file: Option<PathBuf>,
    /// PEM certificates to trust instead of the system's roots.
    pub ca_file: Option<PathBuf>,
    /// The least level that is sent. Default: `warning`.
    #[serde(default)]
    pub level: AlertLevel,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AlertKind {
    Webhook,
    Slack,
    Ntfy,
}

#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AlertLevel {
    Info,
    #[default]
    #[serde(alias = "warn")]
    Warning,
    Error,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CommitStatus {
    /// Which API the forge has.
    pub forge: Forge,
    /// A file with a token that may write commit statuses.
    pub token_file: PathBuf,
    /// The API's base URL. Default: the usual one on the host of `source.url`.
    pub api: Option<String>,
    /// As in `ops/site`. Default: the path of `source.url`.
    pub repository: Option<String>,
    /// What the forge calls the check. Default: `kedge`.
    pub name: Option<String>,
    /// PEM certificates to trust instead of the system's roots. Default: `source.caFile`.
    pub ca_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct JournalBounds {
    /// Older events are dropped. Default: `365d`.
    pub max_age: Option<HumanDuration>,
    /// The oldest events are dropped when all, as JSON, take more. Default: `32MiB`.
    pub max_size: Option<Size<20>>,
}

fn default_state_dir() -> PathBuf {
    "/var/lib/kedge".into()
}

fn default_takeover_after() -> HumanDuration {
    HumanDuration(crate::lease::DEFAULT_DURATION)
}

fn default_interval() -> HumanDuration {
    HumanDuration(Duration::from_secs(60))
}

impl TryFrom<String> for Listen {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_lowercase();
        let address = text.trim_start_matches("http://").trim_end_matches('/');
        match address.trim_start_matches("localhost:").parse() {
            _ if ["off", "false"].contains(&address) => Ok(Self(None)),
            Ok(port) => Ok(Self(Some((Ipv4Addr::LOCALHOST, port).into()))),
            Err(_) => address.parse().map(|address| Self(Some(address))).map_err(
                |_| "expected `off`, or an address and port: 127.0.0.1:9753 for this machine, 0.0.0.0:9753 for anyone",
            ),
        }
    }
}

impl TryFrom<String> for HostName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let expected = "expected a host name, such as kedge.example.org";
        let authority: http::uri::Authority = text.trim().parse().map_err(|_| expected)?;
        if text.contains(['*', '@']) {
            return Err(expected);
        }
        Ok(Self(authority.host().trim_end_matches('.').to_lowercase()))
    }
}

impl HostName {
    /// No DNS server has a say in where such a name leads, so no web page can point it at this machine.
    pub(super) fn bypasses_dns(&self) -> bool {
        self.0 == "localhost"
            || self
                .0
                .trim_matches(['[', ']'])
                .parse::<std::net::IpAddr>()
                .is_ok()
    }
}

impl JournalBounds {
    pub fn bounds(self) -> Bounds {
        let Bounds { age, bytes } = Bounds::default();
        Bounds {
            age: self.max_age.map_or(age, |age| age.0),
            bytes: self.max_size.map_or(bytes, |mib| mib.0 << 20),
        }
    }
}

impl Config {
    /// Relative paths start at the file's own directory.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let read = || {
            let unreadable = |error| {
                Problem::new(format!("cannot be read: {error}"))
                    .hint("name the daemon's config with --config")
            };
            let mut config = Self::parse(&std::fs::read(path).map_err(unreadable)?)?;
            let path = std::path::absolute(path).map_err(unreadable)?;
            config.resolve_paths(path.parent().expect("a file is in a directory"));
            config.file = path;
            Ok(config)
        };
        read().map_err(|problem: Problem| problem.in_file(path.display()))
    }

    /// Where the daemon of a config that is no longer valid may be running. Only the service's own
    /// config is taken to mean the default, so that a mistake never leads to another daemon.
    pub(super) fn guess_state_dir(path: &Path) -> Option<PathBuf> {
        let path = std::path::absolute(path).ok()?;
        let named = || {
            let bytes = std::fs::read(&path).ok()?;
            let documents = yaml::documents(yaml::text(&bytes).ok()?).ok()?;
            let config: serde_json::Value =
                yaml::typed(&yaml::single_document(documents).ok()?).ok()?;
            Some(path.parent()?.join(config["stateDir"].as_str()?))
        };
        named().or_else(|| (path == Path::new(DEFAULT_PATH)).then(default_state_dir))
    }

    fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        let document = yaml::single_document(yaml::documents(yaml::text(bytes)?)?)?;
        let config: Self = yaml::typed(&document)?;
        if config.interval.0.is_zero() {
            return Err(
                Problem::new("interval: needs a time above zero, such as 30s")
                    .at_line(document.line_of(&["interval"])),
            );
        }
        if !(6..=3600).contains(&config.takeover_after.0.as_secs()) {
            return Err(Problem::new("takeoverAfter: needs a time from 6s to 1h")
                .at_line(document.line_of(&["takeoverAfter"])));
        }
        Ok(config)
    }

    fn resolve_paths(&mut self, base: &Path) {
        self.source.resolve_paths(base);
        let mut paths = vec![&mut self.state_dir];
        paths.extend(
            self.webhook
                .as_mut()
                .map(|webhook| &mut webhook.secret_file),
        );
        for AlertTarget {
            url_file,
            token_file,
            ca_file,
            ..
        } in &mut self.alerts
        {
            paths.extend([url_file, token_file, ca_file].into_iter().flatten());
        }
        if let Some(CommitStatus {
            token_file,
            ca_file,
            ..
        }) = &mut self.commit_status
        {
            paths.extend(ca_file.iter_mut().chain([token_file]));
        }
        for path in paths {
            *path = base.join(&*path);
        }
    }

    /// What only a restart can change.
    pub(super) fn restart_only_settings(&self) -> (&Path, Option<Listen>, Option<Listen>) {
        (
            &self.state_dir,
            self.listen,
            self.webhook.as_ref().and_then(|webhook| webhook.listen),
        )
    }
}
