//! What Talos nodes and plain VMs have in common: where a VM goes, how it is made, and how it is
//! kept as declared.

mod baseline;
pub mod cold_start;
mod disk_holder;
pub mod dropped;
pub mod duplicates;
mod host_fit;
mod lifecycle;
mod placement;
mod provisioner;
mod record;
pub mod seed;
pub mod settings;
mod update;
mod vm_diff;

pub use baseline::template_hardware;
pub use lifecycle::{
    VmStatus, check_lock_is_not_stale, check_vm_is_destroyable, check_vm_not_held, conflict,
    removal_fields, report_busy, report_hold, report_unusable,
};
pub use provisioner::Provisioner;
pub use vm_diff::VmDiff;
