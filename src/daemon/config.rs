//! The daemon's config: what a push must not be able to change.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use crate::model::Mode;
use crate::problem::Problem;
use crate::source::SourceConfig;
use crate::spec::Span;
use crate::yaml;

pub const DEFAULT_PATH: &str = "/etc/kedge/config.yaml";
const NOT_BUILT: [&str; 3] = ["listen", "webhook", "alerts"];

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Config {
    pub source: SourceConfig,
    #[serde(default = "default_state_dir")]
    pub state_dir: PathBuf,
    /// How often to look for drift.
    #[serde(default = "default_interval")]
    pub interval: Span,
    #[serde(default)]
    pub mode: Mode,
}

fn default_state_dir() -> PathBuf {
    "/var/lib/kedge".into()
}

fn default_interval() -> Span {
    Span(Duration::from_secs(60))
}

impl Config {
    /// Relative paths start at the file's own directory.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let read = || {
            let unreadable =
                |error| Problem::new(format!("cannot be read: {error}")).hint("name the daemon's config with --config");
            let mut config = Self::parse(&std::fs::read(path).map_err(unreadable)?)?;
            let path = std::path::absolute(path).map_err(unreadable)?;
            let base = path.parent().expect("a file is in a directory");
            config.source.resolve_paths(base);
            config.state_dir = base.join(&config.state_dir);
            Ok(config)
        };
        read().map_err(|problem: Problem| problem.in_file(path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        let document = yaml::single_document(yaml::documents(yaml::text(bytes)?)?)?;
        if let Some(key) = NOT_BUILT.into_iter().find(|key| document.get(key).is_some()) {
            let problem = Problem::new(format!("this kedge does not support `{key}` yet")).hint("remove it");
            return Err(problem.at_line(document.line_of(&[key])));
        }
        let config: Self = yaml::typed(&document)?;
        if config.interval.0.is_zero() {
            return Err(
                Problem::new("interval: needs a time above zero, such as 30s").at_line(document.line_of(&["interval"]))
            );
        }
        Ok(config)
    }
}
