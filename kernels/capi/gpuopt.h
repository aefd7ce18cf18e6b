/* gpuopt: fused, single-pass, multi-tensor optimizer steps. See docs/c-api.md.
 *
 * The library keeps no state between calls and allocates no device memory, and calls on different
 * tensors may run on different threads. Every tensor is one dense run of memory. */
#ifndef GPUOPT_H
#define GPUOPT_H

#include <stddef.h>
#include <stdint.h>

#define GPUOPT_VERSION "0.4.0"
#define GPUOPT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  GPUOPT_OK = 0,
  GPUOPT_INVALID_ARGUMENT, /* Nothing was written. */
  GPUOPT_UNSUPPORTED,      /* A format that the CUDA library lacks. Nothing was written. */
  GPUOPT_OUT_OF_MEMORY,
  GPUOPT_CUDA_ERROR
} gpuopt_code;

typedef struct {
  gpuopt_code code;
  char message[252];
} gpuopt_status;

typedef enum {
  GPUOPT_FLOAT64 = 1,
  GPUOPT_FLOAT32,
  GPUOPT_BFLOAT16,
  GPUOPT_FLOAT16,
  GPUOPT_8BIT, /* State only. */
  GPUOPT_INT32,
  GPUOPT_INT64
} gpuopt_dtype;

/* One float64, float32, int32 or int64 in the tensors' memory. Absent if `address` is null. */
typedef struct {
  void* address;
  gpuopt_dtype dtype;
} gpuopt_number;

typedef enum {
  GPUOPT_SGD = 1,  /* State: none, or {momentum}. */
  GPUOPT_ADAGRAD,  /* {sum}, which the caller may start above zero. */
  GPUOPT_ADADELTA, /* {square_avg, acc_delta} */
  GPUOPT_RMSPROP,  /* {square_avg, grad_avg if centered, momentum if set} */
  GPUOPT_ADAM,     /* {exp_avg, exp_avg_sq, max_exp_avg_sq if GPUOPT_AMSGRAD} */
  GPUOPT_ADAMW,    /* Adam, always with decoupled decay. */
  GPUOPT_LION,     /* {exp_avg}, always with decoupled decay. */
  GPUOPT_ADAMAX,   /* {exp_avg, exp_inf} */
  GPUOPT_RADAM,    /* As Adam, without AMSGrad. */
  GPUOPT_NADAM     /* As Adam, without AMSGrad, and `mu_product`. */
} gpuopt_rule_kind;

enum {
  GPUOPT_MAXIMIZE = 1,
  GPUOPT_DECOUPLED_WEIGHT_DECAY = 2,
  GPUOPT_EPS_INSIDE_SQRT = 4,        /* Adagrad, RMSprop, Adam */
  GPUOPT_NESTEROV = 8,               /* SGD */
  GPUOPT_LR_IN_MOMENTUM = 16,        /* SGD */
  GPUOPT_AMSGRAD_IN_PLACE = 32,      /* Adam */
  GPUOPT_AMSGRAD = 64,               /* Adam */
  GPUOPT_CENTERED = 128,             /* RMSprop */
  GPUOPT_CAUTIOUS_WEIGHT_DECAY = 256 /* AdamW, Lion */
};

/* The hyperparameters of one group, with torch's names. Those of other rules must be zero. */
typedef struct {
  gpuopt_rule_kind kind;
  uint32_t flags;
  double lr, weight_decay, eps;
  double momentum, dampening, lr_decay, rho, alpha, beta1, beta2;
  gpuopt_number lr_at; /* If present, read in place of `lr` when the step runs. */
  double momentum_decay;
} gpuopt_rule;

/* Zero the struct, then set what applies. All state, with the step, starts as zero bytes. */
typedef struct {
  int64_t size; /* Elements. */
  void* weights;
  const void* grad; /* Null leaves the tensor alone. */
  gpuopt_dtype weight_dtype, grad_dtype, state_dtype;
  void* state[3];           /* `size` elements each, in the order given by gpuopt_rule_kind. */
  void* scales[2];          /* With 8-bit state: (size + 31) / 32 bytes per slot. */
  void* master;             /* Optional: `size` uint16 for bf16 weights, float32 for fp16 ones. */
  gpuopt_number step;       /* The tensor's own count. */
  uint32_t rule;            /* Index among the rules. */
  gpuopt_number mu_product; /* For NAdam: a float64 or float32. */
} gpuopt_tensor;

/* All zero, or a null pointer on the CPU, gives a plain step. */
typedef struct {
  double max_grad_norm;        /* Clips to this global norm, and skips on a non-finite one. */
  gpuopt_number grad_norm;     /* Receives the norm, or gives it if `grad_norm_is_given`. */
  int grad_norm_is_given;      /* For a norm summed over several calls or devices. */
  gpuopt_number grad_scale;    /* Gradients are divided by it. */
  gpuopt_number found_inf;     /* Skips the step unless zero. */
  gpuopt_number skipped_steps; /* Advanced on a skip. */
  uint64_t seed;               /* For stochastic rounding. */
  int threads;                 /* CPU: zero for all. */
  void* stream;                /* CUDA: a cudaStream_t of the current device. */
  void* workspace;             /* CUDA: device memory, in use until the stream passes the call. */
  size_t workspace_size;
} gpuopt_options;

/* The version of the library, to compare with GPUOPT_VERSION. */
GPUOPT_API const char* gpuopt_version(void);

/* The defaults of gpuopt.rules, which are torch's where it has the rule. */
GPUOPT_API gpuopt_rule gpuopt_default_rule(gpuopt_rule_kind kind);

/* One step on host memory. */
GPUOPT_API gpuopt_status gpuopt_step(const gpuopt_rule* rules, size_t rule_count,
                                     const gpuopt_tensor* tensors, size_t tensor_count,
                                     const gpuopt_options* options);

/* Only writes options->grad_norm. Of each tensor it reads `size`, `grad` and `grad_dtype`. */
GPUOPT_API gpuopt_status gpuopt_grad_norm(const gpuopt_tensor* tensors, size_t tensor_count,
                                          const gpuopt_options* options);

/* Enough for any call with at most these counts. */
GPUOPT_API size_t gpuopt_cuda_workspace_size(size_t rule_count, size_t tensor_count);

/* The same on device memory, in gpuopt::cuda. They enqueue work and return, also under capture. */
GPUOPT_API gpuopt_status gpuopt_cuda_step(const gpuopt_rule* rules, size_t rule_count,
                                          const gpuopt_tensor* tensors, size_t tensor_count,
                                          const gpuopt_options* options);
GPUOPT_API gpuopt_status gpuopt_cuda_grad_norm(const gpuopt_tensor* tensors, size_t tensor_count,
                                               const gpuopt_options* options);

#ifdef __cplusplus
}
#endif

#endif
