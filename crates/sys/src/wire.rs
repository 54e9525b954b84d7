//! The messages of the Talos API, generated from `proto/`.

use std::fmt;

pub mod common {
    tonic::include_proto!("common");
}

pub mod config {
    tonic::include_proto!("resource.config");
}

pub mod cosi {
    tonic::include_proto!("cosi.resource");
}

pub mod machine {
    tonic::include_proto!("machine");
}

pub mod rpc {
    tonic::include_proto!("rpc");
}

macro_rules! redact_debug {
    ($($message:ty),*) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

redact_debug!(
    common::Data,
    config::MachineConfigSpec,
    cosi::Spec,
    machine::ApplyConfiguration,
    machine::ApplyConfigurationRequest
);

/// It lost its derived `Debug` with the message that it is declared in.
impl fmt::Debug for machine::apply_configuration_request::Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str_name())
    }
}
