//! `kedge secret`: read and write SOPS files.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Subcommand};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;
use zeroize::Zeroizing;

use super::{Global, Outcome, output};
use crate::source::{self, SecretFile};
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_base::yaml::{Kind, Scalar};
use kedge_machineconfig::{Bundle, ServiceAccountKey};
use kedge_sys::clock::Clock;

const MAX_VALUE_BYTES: usize = 1 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Print a SOPS file, decrypted
    Show {
        /// From the site's root
        file: PathBuf,
    },
    /// Set one value, read from standard input or a hidden prompt
    Set {
        #[command(flatten)]
        place: Place,
        /// Refused, and declared only so that the refusal does not print it
        #[arg(hide = true, allow_hyphen_values = true)]
        value: Vec<String>,
    },
    /// Set one value to random letters and digits, without showing it
    Generate {
        #[command(flatten)]
        place: Place,
        /// How many characters
        #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(8..=4096))]
        length: u16,
        /// Overwrite a value that exists
        #[arg(long)]
        replace: bool,
    },
    /// Make a new cluster's Talos secrets bundle, never over one that exists
    Talos {
        /// The NAME of clusters/NAME.yaml
        cluster: String,
    },
}

#[derive(Args)]
pub struct Place {
    /// The value's keys joined by dots, as in proxmox.token
    key: String,
    /// The SOPS file; a new one follows .sops.yaml [default: secrets/secrets.sops.yaml]
    #[arg(long)]
    file: Option<PathBuf>,
}

pub fn run(command: Command, global: &Global) -> Outcome {
    match command {
        Command::Show { file } => show(&file, global)?,
        Command::Set { value, .. } if !value.is_empty() => {
            let problem = Problem::new(
                "a value cannot be an argument, which other users and the shell's history see",
            );
            Err(problem.hint(
                "run `kedge secret set KEY [--file FILE]`, and type the value or pipe it in",
            ))?;
        }
        Command::Set { place, .. } => set(&place, global, true, || read_value(&place.key))?,
        Command::Generate {
            place,
            length,
            replace,
        } => set(&place, global, replace, || {
            Ok(Scalar::new(
                Alphanumeric.sample_string(&mut rand::rng(), length.into()),
                Kind::Str,
            ))
        })?,
        Command::Talos { cluster } => talos(&cluster, global)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn show(name: &Path, global: &Global) -> Result<(), Problem> {
    let file = SecretFile::new(&global.directory, name)?;
    let bytes = file.read()?;
    let keys = source::find_keys()?;
    if !global.json {
        return kedge_sops::plain_bytes(&file.name, &bytes, &keys)
            .map(|plain| output::print(&*plain));
    }
    let (first, left_out) = kedge_sops::plain_json(&file.name, &bytes, &keys)?;
    if left_out > 0 {
        let problem = Problem::new("holds several documents, and JSON shows only the first")
            .in_file(&file.name);
        output::warning(&problem.hint("leave out --json to see them all"));
    }
    output::print(&*first);
    Ok(())
}

fn set(
    place: &Place,
    global: &Global,
    may_replace: bool,
    value: impl FnOnce() -> Result<Scalar, Problem>,
) -> Result<(), Problem> {
    let keys: Vec<&str> = place.key.split('.').collect();
    if keys.contains(&"")
        || place
            .key
            .contains(|character: char| character == '=' || character.is_control())
    {
        let problem = Problem::new("the key must be names joined by dots, as in proxmox.token");
        return Err(
            problem.hint("the value is never an argument: type it at the prompt or pipe it in")
        );
    }
    let file = match &place.file {
        Some(name) => SecretFile::new(&global.directory, name)?,
        None => SecretFile::usual(
            &global.directory,
            &[kedge_spec::SECRETS_FILE.trim_end_matches(".yaml")],
        )?,
    };
    let replaced = file.set(&keys, value()?, may_replace)?;
    if global.json {
        output::json(&json!({ "file": file.name, "key": place.key, "replaced": replaced }));
    } else {
        output::print(format!(
            "{} {} in {}\n",
            if replaced { "Replaced" } else { "Added" },
            place.key,
            file.name
        ));
    }
    Ok(())
}

fn talos(cluster: &str, global: &Global) -> Result<(), Problem> {
    let file = SecretFile::bundle_of(&global.directory, cluster)?;
    if file.exists() {
        let problem =
            Problem::new("exists already, and a cluster cannot be reached without its bundle");
        return Err(problem
            .in_file(&file.name)
            .hint("remove the file only if no cluster was ever built from it"));
    }
    let bundle = || Bundle::generate(Clock::System.now(), ServiceAccountKey::Rsa4096).to_node();
    file.create(bundle, Bundle::is_public)?;
    if global.json {
        output::json(&json!({ "file": file.name, "cluster": cluster }));
    } else {
        output::print(format!(
            "Wrote the Talos secrets of {cluster} to {}\n",
            file.name
        ));
    }
    Ok(())
}

/// One line loses the line ending that `echo` or an editor adds. Several lines, such as a PEM key, stay as they are.
pub fn read_value(key: &str) -> Result<Scalar, Problem> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_VALUE_BYTES + 1));
    let read = if std::io::stdin().is_terminal() {
        eprint!("Value of {key} (hidden): ");
        console::Term::stderr()
            .read_secure_line()
            .map(|line| bytes.extend(Zeroizing::new(line).as_bytes()))
    } else {
        std::io::stdin()
            .take(MAX_VALUE_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .map(drop)
    };
    read.map_err(|error| Problem::new(format!("cannot read the value: {error}")))?;
    if bytes.len() > MAX_VALUE_BYTES {
        return Err(Problem::new(format!(
            "the value is larger than the limit of {} MiB",
            MAX_VALUE_BYTES >> 20
        )));
    }
    let text = yaml::text(&bytes)
        .map_err(|_| Problem::new("the value is not UTF-8 text").hint("pipe it through base64"))?;
    match text.trim_end_matches(['\r', '\n']) {
        "" => Err(Problem::new("the value is empty, so nothing was written")),
        line => Ok(Scalar::new(
            if line.contains('\n') { text } else { line },
            Kind::Str,
        )),
    }
}
