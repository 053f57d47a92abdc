load_from:
  - python_module:
      module_name: robodata_pipelines.definitions
      location_name: robodata_pipelines
