//! Editing and loading a lab's site.

use std::sync::Arc;

use kedge::demo::node_line;
use kedge::reconcile::Input;
use kedge_base::problem::Problems;
use kedge_model::{Desired, Role, RunOptions, Tree};

use super::{CLUSTER, Lab};

impl Lab {
    #[track_caller]
    pub fn change(&mut self, path: &str, old: &str, new: &str) {
        assert!(self.files[path].contains(old), "{path} lacks {old:?}");
        self.write(path, &self.files[path].replace(old, new));
    }

    /// Also pushes, if the daemon runs.
    pub fn write(&mut self, path: &str, text: &str) {
        self.files.insert(path.to_owned(), text.to_owned());
        self.witness().declare(|declared| declared.halted_at = None);
        self.push();
    }

    /// Writes a file as sops would encrypt it. The referee looks out for its words that start with
    /// `marker-`.
    pub fn seal(&mut self, path: &str, text: &str) {
        let markers = text
            .split(|letter: char| !letter.is_alphanumeric() && letter != '-')
            .filter(|word| word.starts_with("marker-"));
        self.witness()
            .declare(|declared| declared.secrets.extend(markers.map(String::from)));
        self.write(path, &crate::support::secrets::sealed(text, &self.keys));
    }

    pub fn policy(&mut self, line: &str) {
        self.change(CLUSTER, "policy:\n", &format!("policy:\n  {line}\n"));
    }

    /// Adds a patch for every node, or replaces the one that an earlier call added.
    pub fn patch_all(&mut self, text: &str) {
        self.files.insert("talos/own.yaml".into(), text.into());
        self.write(
            CLUSTER,
            &self.files[CLUSTER].replace(
                "[talos/resolver.yaml]",
                "[talos/resolver.yaml, talos/own.yaml]",
            ),
        );
    }

    /// kedge chooses its host.
    pub fn add_node(&mut self, role: Role, index: u8) {
        let line = node_line(self.sim.settings(), 1, role, index);
        let line = line
            .split(' ')
            .filter(|word| *word != "host:" && !word.starts_with("pve"))
            .collect::<Vec<_>>()
            .join(" ");
        self.write(CLUSTER, &(self.files[CLUSTER].clone() + &line));
    }

    pub fn remove_node(&mut self, node: &str) {
        let line = self.files[CLUSTER]
            .lines()
            .find(|line| line.starts_with(&format!("  {node}:")))
            .unwrap();
        self.change(CLUSTER, &format!("{line}\n"), "");
    }

    pub fn tree(&self) -> Tree {
        Tree {
            files: self
                .files
                .iter()
                .map(|(path, text)| (path.clone(), Ok(text.clone().into())))
                .collect(),
        }
    }

    pub fn load(&self) -> Result<Desired, Problems> {
        kedge_spec::load(&self.tree(), &self.keys)
    }

    pub fn input(&mut self, options: RunOptions) -> Input {
        let kept = self.loaded.take().filter(|(files, _)| *files == self.files);
        let (_, desired) = self
            .loaded
            .insert(kept.unwrap_or_else(|| (self.files.clone(), Arc::new(self.load().unwrap()))));
        let commit = Some(kedge_model::digest(self.files.values()));
        Input {
            desired: desired.clone(),
            commit,
            ..Input::new(Desired::default(), options)
        }
    }
}
