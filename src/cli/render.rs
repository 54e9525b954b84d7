//! `kedge render`

use std::process::ExitCode;

use clap::Args;
use secrecy::ExposeSecret;

use super::{Global, Outcome, output, site};
use kedge_base::problem::Problem;

#[derive(Args)]
pub struct Arguments {
    /// Its name in the site
    node: String,
    /// Print keys and tokens too
    #[arg(long)]
    show_secrets: bool,
}

pub fn run(
    Arguments {
        node: name,
        show_secrets,
    }: Arguments,
    global: &Global,
) -> Outcome {
    let desired = site::load(global)?;
    let node = desired
        .nodes()
        .find(|node| node.name == name)
        .ok_or_else(|| {
            Problem::new(format!("the site has no node `{name}`"))
                .suggest(&name, desired.nodes().map(|node| node.name.as_str()))
        })?;
    let text = if show_secrets {
        node.config.text()
    } else {
        node.config.redacted().into()
    };
    output::yaml(text.expose_secret(), global.json, true)?;
    Ok(ExitCode::SUCCESS)
}
