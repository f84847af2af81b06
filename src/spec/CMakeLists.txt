outrider_room(planner
  SOURCES
    planner/acceptance.cpp planner/acceptance_model.cpp planner/cost_model.cpp planner/forecast.cpp
    planner/kalman_filter.cpp planner/planner.cpp planner/tree.cpp)
# The filter's loops run between rounds, and are written for the vectoriser.
set_source_files_properties(planner/kalman_filter.cpp PROPERTIES COMPILE_OPTIONS -O3
  SKIP_PRECOMPILE_HEADERS ON)

file(GLOB drafters CONFIGURE_DEPENDS drafters/*.cpp)
outrider_room(spec SOURCES ${drafters} LINKS outrider_planner outrider_model)
