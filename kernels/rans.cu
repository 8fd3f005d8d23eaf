// The GPU's entry points to the entropy coder: a thread for each table or stream.
// It is compiled with the text of rans.h before it, as CuPy's cache does not see changes to an included file.

RANS_FUNCTION rans::Index thread_index() { return (rans::Index)blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void rans_guide(const rans::Job job) {
  if (thread_index() < job.tables) rans::build_guide(job, thread_index());
}

extern "C" __global__ void rans_encode(const rans::Job job) {
  if (thread_index() < rans::streams(job)) rans::encode_stream(job, thread_index());
}

// Each row of the grid has a job. A stream is slow, so only many jobs at once can fill a GPU.
extern "C" __global__ void rans_decode(const rans::Job* jobs) {
  const rans::Job job = jobs[blockIdx.y];
  if (thread_index() < rans::streams(job)) rans::decode_streams<rans::OneLane, 1>(job, thread_index());
}
