outrider_room(planner
  SOURCES
    planner/acceptance.cpp planner/cost_model.cpp planner/forecast.cpp planner/linear_filter.cpp planner/planner.cpp
    planner/rater.cpp planner/row_market.cpp planner/tree.cpp)
# The filter's loops run between rounds, and are written for the vectoriser.
set_source_files_properties(planner/linear_filter.cpp PROPERTIES COMPILE_OPTIONS -O3)

outrider_room(spec
  SOURCES drafters/block_drafter.cpp drafters/lookup_drafter.cpp drafters/mtp_drafter.cpp
  LINKS outrider_planner outrider_model)
