//! `kedge schema`

use std::process::ExitCode;

use clap::{Args, ValueEnum};
use serde_json::{Value, json};

use super::{Global, Outcome, output};
use crate::daemon;
use crate::onboard;
use crate::source;

#[derive(Args)]
pub struct Arguments {
    /// The kind of file [default: all, by name]
    kind: Option<Kind>,
    /// Write the site's into .kedge/schemas, where its files link to them
    #[arg(long, conflicts_with = "kind")]
    write: bool,
}

#[derive(Clone, ValueEnum)]
enum Kind {
    Site,
    Cluster,
    Component,
    Config,
}

pub fn run(Arguments { kind, write }: Arguments, global: &Global) -> Outcome {
    if !write {
        let all = Value::from_iter(
            kedge_spec::schemas()
                .into_iter()
                .chain([("config", kedge_spec::schema_of::<daemon::Config>())]),
        );
        output::json(
            kind.and_then(|kind| kind.to_possible_value())
                .map_or(&all, |kind| &all[kind.get_name()]),
        );
        return Ok(ExitCode::SUCCESS);
    }
    let mut paths = Vec::new();
    for (path, text) in onboard::schema_files() {
        source::replace_file(&global.directory.join(&path), &text)?;
        paths.push(path);
    }
    if global.json {
        output::json(&json!({"files": paths}))
    } else {
        for path in paths.iter() {
            output::print(format!("Wrote {path}\n"));
        }
    }
    Ok(ExitCode::SUCCESS)
}
