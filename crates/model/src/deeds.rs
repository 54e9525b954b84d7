//! Who did what to a VM, as far as Proxmox's cluster log tells.

use std::collections::BTreeSet;

use super::{Action, VmId};

/// The newest first.
#[derive(Debug, Default)]
pub struct Deeds(pub Vec<Deed>);

#[derive(Debug)]
pub struct Deed {
    pub vmid: VmId,
    /// None for kedge's own token.
    pub user: Option<String>,
    pub kind: DeedKind,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DeedKind {
    /// Set, deleted or reverted these options.
    Edit(BTreeSet<String>),
    Create,
    Start,
    Stop,
    Destroy,
}

impl Deeds {
    /// Only the last deed of its kind counts, so that nobody is blamed for what kedge has since put right.
    pub fn author(&self, vmid: VmId, action: Action, field: &str) -> Option<String> {
        let mut deeds = self.0.iter().filter(|deed| deed.vmid == vmid);
        let option = field.rsplit(' ').next()?.split('.').next()?;
        let deed = match action {
            Action::Create | Action::Replace => deeds.next().filter(|deed| deed.kind == DeedKind::Destroy),
            // Under HA the person only asks, and the manager then stops the VM as root.
            Action::Start => (deeds.take_while(|deed| ![DeedKind::Start, DeedKind::Create].contains(&deed.kind)))
                .filter(|deed| deed.kind == DeedKind::Stop)
                .last(),
            _ => deeds.find(|deed| matches!(&deed.kind, DeedKind::Edit(options) if options.contains(option))),
        };
        deed?.user.clone()
    }
}
