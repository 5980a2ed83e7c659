# The keys of the Trainer's accelerator_config.
title: the Trainer's accelerator_config
other_job: >-
  split_batches gradient_accumulation_kwargs.num_steps
harmless: >-
  dispatch_batches even_batches gradient_accumulation_kwargs.* non_blocking use_configured_state use_seedable_sampler
