//! Who did what to a VM, as far as Proxmox's cluster log tells.

use std::collections::BTreeSet;

use super::{Action, VmId};

/// The newest first.
#[derive(Debug, Default)]
pub struct AuditLog(pub Vec<AuditEntry>);

#[derive(Debug)]
pub struct AuditEntry {
    pub vmid: VmId,
    /// None for kedge's own token.
    pub user: Option<String>,
    pub kind: AuditAction,
}

#[derive(Debug, PartialEq, Eq)]
pub enum AuditAction {
    /// Set, deleted or reverted these options.
    Edit(BTreeSet<String>),
    Create,
    Start,
    Stop,
    Destroy,
}

impl AuditLog {
    /// Only the last deed of its kind counts, so that nobody is blamed for what kedge has since put
    /// right.
    pub fn author(&self, vmid: VmId, action: Action, field: &str) -> Option<String> {
        let mut audit_log = self.0.iter().filter(|entry| entry.vmid == vmid);
        let option = field.rsplit(' ').next()?.split('.').next()?;
        let entry = match action {
            Action::Create | Action::Replace => audit_log.next().filter(|entry| entry.kind == AuditAction::Destroy),
            // Under HA the person only asks, and the manager then stops the VM as root.
            Action::Start => (audit_log
                .take_while(|entry| ![AuditAction::Start, AuditAction::Create].contains(&entry.kind)))
            .filter(|entry| entry.kind == AuditAction::Stop)
            .last(),
            _ => audit_log.find(|entry| matches!(&entry.kind, AuditAction::Edit(options) if options.contains(option))),
        };
        entry?.user.clone()
    }
}
