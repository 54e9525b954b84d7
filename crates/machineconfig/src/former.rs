//! kedge 0.1.0 read Talos's files by the YAML standard, which is not quite how Talos reads them,
//! and nodes still run what it made of them. They are not to reboot for the correction alone.

use std::sync::Arc;

use super::Config;
use super::patch::operations;
use kedge_base::Minor;
use kedge_base::yaml::{self, Node};

/// What 0.1.0 read, if that is not `present`.
pub fn reading(text: &str, present: &[Node]) -> Option<Vec<Node>> {
    let is_json6902 = operations(present).is_some();
    if !is_json6902 && !yaml::may_differ_for_talos(text) {
        return None;
    }
    let former = yaml::documents(text).ok()?;
    // Equal numbers may be spelt differently, which counts where Talos wants text.
    let is_respelt = is_json6902 && spellings(&former) != spellings(present);
    (is_respelt || former != present).then_some(former)
}

fn spellings(documents: &[Node]) -> Vec<Node> {
    let mut spelt = documents.to_vec();
    for document in &mut spelt {
        document.each_scalar(&mut |node| *node = Node::string(node.as_text().unwrap_or_default()));
    }
    spelt
}

impl Config {
    /// With the former reading of whatever takes a reboot, and the present one of the rest.
    pub fn with_former_boot_settings(&self, running: Minor) -> Option<Config> {
        let mixed = self.without_reboot(self.former()?, running);
        let redactions = Arc::new(self.redactions().clone());
        Some(Config::new(mixed.documents().to_vec(), redactions))
    }
}
