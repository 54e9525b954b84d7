//! Tests against real programs and upstream data. A missing one fails the test.

mod machineconfig;
