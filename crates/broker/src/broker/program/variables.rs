// SPDX-License-Identifier: MPL-2.0
//! The variables that stop at the broker.
//!
//! They describe the broker or the job that it runs as, and would mislead its children. MPI libraries read those of
//! other launchers too, and then take the broker's rank and node for their own. Each entry here is a prefix.

use ferroflux_sys::spawn::SpawnEnvironment;

const JOB_VARIABLES: &[&str] = &[
    "FLUX_JOB_",
    "FLUX_TASK_",
    "FLUX_KVS_NAMESPACE",
    "FLUX_PMI_LIBRARY_PATH",
    "FLUX_PROXY_REMOTE",
    "FLUX_ENCLOSING_ID",
    "FLUX_CONF_DIR",
    "PMI_",
    "PMIX_",
    "I_MPI_PMI_LIBRARY",
    "SLURM_",
    "SLURMD_",
    "PALS_",
    "OMPI_COMM_WORLD_",
    // These are set by Hydra.
    "HYDI_CONTROL_FD",
    "MPI_LOCALNRANKS",
    "MPI_LOCALRANKID",
    "MPIR_CVAR_CH3_INTERFACE_HOSTNAME",
];

/// These are set by Open MPI's `mpirun`. Without that, some of them can only be a user's settings, and are kept.
const MPIRUN_VARIABLES: &[&str] = &[
    "OMPI_APP_CTX_NUM_PROCS",
    "OMPI_ARGV",
    "OMPI_COMMAND",
    "OMPI_FILE_LOCATION",
    "OMPI_FIRST_RANKS",
    "OMPI_LIBDIR_LOC",
    "OMPI_MCA_PREFIXES",
    "OMPI_MCA_cpu_type",
    "OMPI_MCA_ess",
    "OMPI_MCA_initial_wdir",
    "OMPI_MCA_mpi_oversubscribe",
    "OMPI_MCA_num_procs",
    "OMPI_MCA_orte_",
    "OMPI_MCA_pmix",
    "OMPI_MCA_shmem_RUNTIME_QUERY_hint",
    "OMPI_NUM_APP_CTX",
    "OMPI_TOOL_NAME",
    "OMPI_UNIVERSE_SIZE",
    "OMPI_VERSION",
    "OMPI_WORLD_",
    "OPAL_USER_PARAMS_GIVEN",
    "PRTE_LAUNCHED",
    "PRTE_SHARED_FS",
];

/// Those among them that are a site's or a user's settings, and say nothing of a job.
const SETTINGS: &[&str] = &["SLURM_CONF", "PMIX_MCA_", "OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_pmix_"];

pub fn remove_job_variables(environment: &mut SpawnEnvironment) {
    let is_under_mpirun = environment.get("OMPI_COMM_WORLD_SIZE").is_some();
    environment.retain(|name| {
        let is_in = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
        let is_of_job = is_in(JOB_VARIABLES) || (is_under_mpirun && is_in(MPIRUN_VARIABLES));
        !is_of_job || is_in(SETTINGS)
    });
}
