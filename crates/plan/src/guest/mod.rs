//! What Talos nodes and plain VMs have in common: where a VM goes, how it is made, and how it is
//! kept as declared.

pub mod duplicates;
mod lifecycle;
mod placement;
mod provisioner;
pub mod settings;
mod update;
mod vm_diff;

pub use lifecycle::{
    VmStatus, check_vm_is_destroyable, check_vm_not_held, conflict, removal_fields, report_hold,
    report_unusable,
};
pub use provisioner::Provisioner;
pub use vm_diff::VmDiff;
