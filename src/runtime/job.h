// This process as one rank of a job: joining, agreeing with the others, and never waiting for ever.
#pragma once

#include "ops/collective.h"

// Starts MPI, once. The job is left when the process exits.
Error job_join(void);

const Ranks *job_ranks(void);  // their size is 0 until then

// A rank that waits this long for the others ends its process, and so the job.
void job_set_timeout(double seconds);

// Fails on every rank of a group, with the first line that differs, unless all give the same text.
Error job_agree(int group, const char *text);

// Every rank calls it. Those that give the same colour make a group; one that gives -1 stays out.
Error job_split(int colour, int *group);

Error job_range(int64_t value, int64_t *least, int64_t *most);  // over the ranks
