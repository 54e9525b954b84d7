use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;

use super::{Global, Outcome, output};
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Flavor, Node};
use kedge_machineconfig::{Patch, merge_like_talosctl};
use kedge_model::Minor;

#[derive(Args)]
pub struct Arguments {
    /// A machine config
    base: PathBuf,
    /// Strategic-merge or JSON6902 patches, applied in order
    #[arg(required = true, value_name = "PATCH")]
    patches: Vec<PathBuf>,
    /// The Talos release whose rules apply [default: the oldest, from v1.12, that can read BASE]
    #[arg(long, value_name = "v1.N")]
    talos: Option<Minor>,
}

pub fn run(arguments: Arguments, global: &Global) -> Outcome {
    let name = |path: &Path| path.display().to_string();
    let read = |path: &Path| {
        documents(&global.directory.join(path)).map_err(|problem| problem.in_file(name(path)))
    };
    let base = read(&arguments.base)?;
    let patches = arguments
        .patches
        .iter()
        .map(|path| Patch::verbatim(&name(path), read(path)?));
    let patches = patches.collect::<Result<Vec<_>, _>>()?;
    let (merged, warnings) =
        merge_like_talosctl(&name(&arguments.base), base, &patches, arguments.talos)?;
    for warning in warnings.iter() {
        output::warning(warning);
    }
    if global.json {
        output::json(&merged.iter().map(Node::expose_json).collect::<Vec<_>>());
    } else {
        output::print(yaml::to_text(&merged).as_bytes());
    }
    Ok(ExitCode::SUCCESS)
}

fn documents(path: &Path) -> Result<Vec<Node>, Problem> {
    let bytes =
        std::fs::read(path).map_err(|error| Problem::new(format!("cannot be read: {error}")))?;
    yaml::documents_with(yaml::text(&bytes)?, Flavor::Talos)
}
