"""SAPP, MindSpore's pipeline balancer, whose layer descriptions we read and write."""
